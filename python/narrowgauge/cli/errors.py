"""How a subcommand reports a fault that the user can put right."""


class UserError(Exception):
    """Ends the command with its message, which names the cause and the remedy, and no traceback."""


class OutOfMemoryError(UserError):
    """It may meet one rank of a run alone, in the middle of a step."""


def describe(error: UserError | OSError) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def one_line(cause: BaseException) -> str:
    """Another library's message, to be quoted in one of ours."""
    return " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
