"""The errors that a user can fix. Commands print them as one line, without a traceback."""


class InputError(Exception):
    """A file cannot be used. The message names the file and the cause; the exit status is 1."""


class UsageError(Exception):
    """The request is invalid, and nothing was started. The exit status is 2."""


def format_error(error: Exception) -> str:
    """Format any exception as one line."""
    if isinstance(error, InputError | UsageError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {error}"
