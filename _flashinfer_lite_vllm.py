"""The plug-in that every vLLM process loads, whichever attention back end it uses.

It lies outside the package so that only a process that picks this back end imports the package.
"""

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

NAME = "FLASHINFER_LITE"


def register() -> AttentionBackendEnum | None:
    """Makes `--attention-backend FLASHINFER_LITE` a choice, and returns vLLM's value for it."""
    if not hasattr(AttentionBackendEnum, "register"):  # An old vLLM, which must still start.
        return None
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "flashinfer_lite.integrations.vllm.Backend")
        # A spawned engine unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
