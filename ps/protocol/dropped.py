"""Keeps a client of revision 0 away from a name that was dropped since it connected.

Such a client cannot tell a new table from an earlier one of the same name, and does not say who it
is when it asks for the catalog. But it does send back the map's version. So once it has lived
through a drop, its versions are *stamped*: their upper half is the last version that it knew
before. The servers then refuse it the names that were dropped later.
"""

from collections.abc import Iterable, Mapping

from ps.errors import ConflictError, NotFoundError

Dropped = Mapping[str, int]  # For each name, the first version of the map after its last drop.

_SHIFT = 32
_KEPT = 1024  # Only so many of the latest dropped names are remembered.
_FORGOTTEN = ""  # This key, which is no name, has the latest version among the others.


def with_names(dropped: Dropped, names: Iterable[str], version: int) -> dict[str, int]:
    latest = sorted({**dropped, **dict.fromkeys(names, version)}.items(), key=lambda item: item[1])
    kept = dict(latest[-_KEPT:])
    return kept | {_FORGOTTEN: latest[-_KEPT - 1][1]} if len(latest) > _KEPT else kept


def plain_version(version: int) -> int:
    return version & ((1 << _SHIFT) - 1)


def barred(dropped: Dropped, known: int) -> set[str]:
    """Returns the names that a client may not use, given the version that it knows, if any."""
    since = known >> _SHIFT or known
    if dropped.get(_FORGOTTEN, 0) > since > 0:
        raise ConflictError(
            f"more than {_KEPT:,} names have been dropped since this worker connected, and it may "
            "have the declaration of one; call ps.connect again"
        )
    return {name for name, version in dropped.items() if version > since > 0}


def stamped(version: int, dropped: Dropped, known: int) -> int:
    """Returns `version` as it is given to a client that knows the version `known`."""
    if known >> _SHIFT or barred(dropped, known):
        return (known >> _SHIFT or known) << _SHIFT | version
    return version


def check_names(names: Iterable[str], dropped: Dropped, known: int) -> None:
    since = known >> _SHIFT or known
    for name in names:
        if name and dropped.get(name, 0) > since:
            raise NotFoundError(
                f"{name!r} has been dropped since this worker connected; to use a new one of that "
                "name, connect again"
            )
