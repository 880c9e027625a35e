"""Every error that wdcp raises on purpose. Each is built from its message alone, so that it
can cross the wire as a class name and a sentence."""


class WdcpError(Exception):
    """The root of all errors raised on purpose."""


class UsageError(WdcpError, ValueError):
    """An argument, or the order of calls, is wrong."""


class NotARunError(WdcpError):
    """The location holds no run."""


class MissingStepError(WdcpError):
    """The run does not hold the step that was asked for."""


class ExpiredError(MissingStepError):
    """Retention dropped the checkpoint while it was being read."""


class UnstorableError(WdcpError):
    """A value in the state cannot be stored exactly."""


class MismatchError(WdcpError):
    """A checkpoint does not fit the live state."""


class ConflictError(WdcpError):
    """The run has moved on without this writer."""


class BaseRequiredError(WdcpError):
    """The repository refuses a part that leans on older ones. The writer then sends a base."""


class DamagedError(WdcpError):
    """Stored bytes are wrong or gone. Trying again will not help."""


class VersionError(WdcpError):
    """A newer release of wdcp wrote this, or client and server speak different protocols."""


class StorageError(WdcpError):
    """The store refused a request, which says nothing about the data in it."""


class AccessError(StorageError):
    """The server refused this token or certificate, or its own certificate cannot be trusted."""


class UnauthenticatedError(AccessError):
    """The call had no token that the server knows."""


class LimitError(StorageError):
    """The upload or the run is larger than the server allows."""


class UnavailableError(StorageError):
    """The store or server failed in a way that may pass."""
