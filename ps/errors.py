"""Every error that Shardwell raises, and its warnings."""


class Error(Exception):
    """The base of all of Shardwell's errors."""


class InvalidError(Error, ValueError):
    """The input is bad. Nothing was changed."""


class NotFoundError(InvalidError):
    """No parameter, table or checkpoint has that name."""


class ConflictError(InvalidError):
    """The request contradicts what already exists."""


class AuthError(Error):
    """The token or a certificate is missing or wrong, or the token allows only reading."""


class WrongTokenError(AuthError):
    """The two ends of a connection do not hold the same token."""


class LimitError(Error):
    """A stated limit, the memory or the disk would be exceeded."""


class OutOfMemoryError(LimitError, MemoryError):
    """This process has no memory for a result."""

    @classmethod
    def of(cls, error: MemoryError) -> "OutOfMemoryError":
        """Returns `error` as this class, so that it is one of Shardwell's errors too."""
        if isinstance(error, cls):
            return error
        return cls(f"this process has no memory for the rows that it asked for ({error})")


class UnavailableError(Error):
    """A shard, the coordinator or another worker did not answer in time."""


class StorageError(Error):
    """Stored state is damaged, missing, unreadable or of a newer format."""


class DeviceError(Error):
    """The requested device or its library is missing."""


class LaunchError(Error):
    """A cluster or its workers could not be started."""


class FencedError(UnavailableError):
    """This shard has been replaced and may acknowledge nothing."""


class LostPushWarning(RuntimeWarning):
    """A shard came back without some pushes, or a push failed and no call could report it."""


class NonFiniteWarning(RuntimeWarning):
    """Updates have driven some weights to NaN or infinity."""


class WarmStartWarning(RuntimeWarning):
    """The optimizer rebuilds weights from its own state, so it will discard the given ones."""


class FewReplicasWarning(RuntimeWarning):
    """A shard has had fewer copies than `replicas` for some time."""
