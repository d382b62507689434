"""The exceptions that commands show as one line instead of a traceback."""


class FoldNetError(RuntimeError):
    """A problem that the user can put right. The message names the cause and the way out."""


class Diverged(FoldNetError):
    """Training reached values that are not finite."""


class Interrupted(BaseException):
    """A signal stopped the work, which was saved first. Like KeyboardInterrupt, it is no Exception."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def brief(error: BaseException) -> str:
    """The first line of a library's exception, to quote in a message of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
