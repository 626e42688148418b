"""The errors that end a service."""


class StartupError(Exception):
    """Something that the operator can mend. It is shown as one line, with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class CannotGoOn(Exception):
    """A running service has a fault that only a new start mends."""
