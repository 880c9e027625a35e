"""The errors that wdcp raises. Each takes only a message, so a server can send it by name."""

from wdcp.messages import shorten


class WdcpError(Exception):
    """The base class of all wdcp's errors. It shortens a message that quotes very long text."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(shorten(arg) if isinstance(arg, str) else arg for arg in args))


class UsageError(WdcpError, ValueError):
    """An argument, or the order of calls, is wrong."""


class NotARunError(WdcpError):
    """The location holds no run."""


class MissingStepError(WdcpError):
    """The run does not hold the step that was asked for."""


class ExpiredError(MissingStepError):
    """Retention deleted the checkpoint while it was being read."""


class UnstorableError(WdcpError):
    """A value in the state cannot be stored exactly."""


class OutOfMemoryError(WdcpError, MemoryError):
    """There was not enough memory for a save. The live state and the run are unharmed."""


class MismatchError(WdcpError):
    """A checkpoint does not fit the live state."""


class ConflictError(WdcpError):
    """Another writer has saved to the run or rolled it back, so this one may not commit."""


class BaseRequiredError(WdcpError):
    """The repository refuses a part that depends on older ones. The writer must send a base."""


class DamagedError(WdcpError):
    """Stored data is corrupt or missing. Retrying will not help."""


class VersionError(WdcpError):
    """A newer release of wdcp wrote the data, or client and server use different protocols."""


class StorageError(WdcpError):
    """A request to the store failed. This does not mean that the stored data is damaged."""


class AccessError(StorageError):
    """The server refused the token or certificate, or its own certificate is not trusted."""


class UnauthenticatedError(AccessError):
    """The call had no token that the server knows."""


class LimitError(StorageError):
    """The upload or the run is larger than the server allows."""


class UnavailableError(StorageError):
    """The store or server failed in a way that may be temporary."""
