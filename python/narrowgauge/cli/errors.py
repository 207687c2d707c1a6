"""How a subcommand reports a fault that the user can put right."""


class UserError(Exception):
    """Ends the command with its message, which names the cause and the remedy, and no traceback."""


def one_line(cause: BaseException) -> str:
    """Another library's message, to be quoted in one of ours."""
    return " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
