"""FlashInfer's batch functions and wrappers, each a thin layer over one call of the binding.

The `decode`, `prefill` and `mla` modules export them under FlashInfer's names. They run once for
each layer of each step, so they call the binding themselves and read little off their tensors.
"""
