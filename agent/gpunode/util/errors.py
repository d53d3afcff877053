class GpunodeError(Exception):
    """A failure whose message is written for the operator: no traceback goes with it."""


def describe(error: BaseException) -> str:
    """The cause in a few words, without Python's `[Errno 13]` dressing."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
