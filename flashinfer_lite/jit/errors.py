class BuildError(RuntimeError):
    """A library is not in the cache and could not be built. The message says what to do."""
