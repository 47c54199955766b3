"""How failures of the file system and damaged files are reported."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from ps.errors import Error, LimitError, StorageError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NoAnswerError(StorageError):
    """A store did not answer in time, so the operation may or may not take effect."""


def failure(error: BaseException, verb: str, path: str) -> Error:
    """Returns a `LimitError` for a full disk or quota, and otherwise a `StorageError`."""
    reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    if getattr(error, "errno", None) in _FULL:
        return LimitError(f"cannot {verb} {path}: {reason}; free some disk space and try again")
    return StorageError(f"cannot {verb} {path}: {reason}")


@contextmanager
def reporting(verb: str, path: str, kind: type[Exception] = OSError) -> Iterator[None]:
    """Turns exceptions of `kind` into errors which say that `path` could not be dealt with."""
    try:
        yield
    except Error:
        raise
    except kind as error:
        raise failure(error, verb, path) from error


def damaged(path: str, reason: str) -> StorageError:
    return StorageError(f"{path} is damaged: {reason}; put back a good copy, or use a checkpoint")


def missing(path: str) -> StorageError:
    return StorageError(f"{path} is missing; put it back, or use a checkpoint that is whole")


def too_new(path: str, version: int, known: int) -> StorageError:
    return StorageError(
        f"{path} has format version {version}, newer than the version {known} that this "
        "Shardwell reads; upgrade Shardwell"
    )


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """Wraps code that takes apart data from `path`, and reports any surprise as damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise damaged(path, f"unexpected contents ({type(error).__name__}: {error})") from error
