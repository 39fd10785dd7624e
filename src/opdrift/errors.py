"""Errors that users are meant to read."""


class BadInput(Exception):
    """The model, data, options or output folder cannot be used. The message says why and what to do."""


def one_line(error: BaseException) -> str:
    """The type and first line of an exception's root cause, which vendor code tends to wrap."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
