"""The error type for failures that a user should read."""


class GpunodeError(Exception):
    """A failure whose message is written for the user, and is shown without a traceback."""


def describe(error: BaseException) -> str:
    """Returns an error's cause in a few words, without a prefix such as `[Errno 13]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
