"""Benchmarks of flashinfer_lite against its peers. See docs/benchmarking.md."""
