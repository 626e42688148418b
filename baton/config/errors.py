"""The error that ends start-up."""


class StartupError(Exception):
    """Something that the operator can mend. It is shown as one line, with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))
