"""Every failure that a user can act on. Each message names the cause."""


class VoirdireError(Exception):
    """A failure that is shown as one message, without a traceback."""

    exit_status = 1


class BadInput(VoirdireError):
    """An argument, file or model name that the user must correct."""

    exit_status = 2


class ExpectationFailedError(VoirdireError):
    """The work was done, and its result is not the one that the caller required."""

    exit_status = 3


class RequestError(VoirdireError):
    """A request brought no answer.

    It is `may_be_billed` when the server may have charged for it, an `is_server_wide` when no other
    request is likely to fare better, and `is_transient` when the same one may succeed later.
    """

    def __init__(
        self,
        message: str,
        *,
        may_be_billed: bool = False,
        is_server_wide: bool = False,
        is_transient: bool = False,
    ) -> None:
        super().__init__(message)
        self.may_be_billed, self.is_server_wide, self.is_transient = (
            may_be_billed,
            is_server_wide,
            is_transient,
        )


class ServerError(RequestError):
    """The server failed after it accepted the request, possibly because of what it generated."""

    def __init__(self, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message, may_be_billed=True, is_transient=is_transient)


def describe_error(error: Exception) -> str:
    """One message for any failure."""
    if isinstance(error, VoirdireError | ValueError):
        return str(error)
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"


def get_first_line(error: BaseException) -> str:
    """The gist of a library's long message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class UndecidedError(VoirdireError):
    """An expectation was stated, and the result neither meets nor contradicts it."""

    exit_status = 4
