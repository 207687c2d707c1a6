"""How a subcommand reports a fault that the user can put right."""


class UserError(Exception):
    """Ends the command with its message, which names the cause and the remedy, and no traceback."""
