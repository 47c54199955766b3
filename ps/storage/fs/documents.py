"""Small JSON files that are replaced atomically and carry a checksum and a format version."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from ps.errors import Error
from ps.storage.fs.failures import damaged, too_new
from ps.storage.fs.folder import Folder
from ps.storage.fs.reserve import Reserve

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Record = TypeVar("_Record", bound="DataclassInstance")

VERSION = 1
# The latest version of each kind of document that has several. docs/checkpoints.md says what each
# version added.
_VERSIONS = {"cluster": 4, "snapshot": 4, "catalog": 2, "checkpoint": 3}
DRAFT = ".tmp"  # This ends the name of a document that is not in place yet.
# A reserve is resized only in steps of this size. Its least size covers the remainder.
_RESERVE_STEP = 32 << 10


def write_document(
    folder: Folder,
    name: str,
    kind: str,
    data: dict[str, Any],
    *,
    sync: bool = True,
    guard: Callable[[], None] | None = None,
    version: int | None = None,
) -> int:
    """Replaces a document atomically, and returns the size of the encoded `data`.

    `guard` runs between writing the draft and moving it into place, and may raise. `version` may be
    below the latest if `data` needs no more, so that older releases can read it.
    """
    body = _encode(data)
    start = json.dumps(
        {
            "format": f"shardwell {kind}",
            "version": version or _VERSIONS.get(kind, VERSION),
            "checksum": _checksum(body),
        }
    )
    draft = name + DRAFT
    try:
        folder.write(draft, [start[:-1].encode(), b', "data": ', body, b"}\n"])
        if sync:
            folder.sync([draft])
        if guard:
            guard()
        folder.rename(draft, name)
    except Error:
        with suppress(Error):
            folder.remove(draft)
        raise
    if sync:
        folder.sync()
    return len(body)


def write_vital_document(
    folder: Folder, name: str, kind: str, data: dict[str, Any], reserve: Reserve
) -> None:
    """Writes a document even on a full disk, and has `reserve` keep room for the next version."""
    size = 0

    def write() -> None:
        nonlocal size
        size = write_document(folder, name, kind, data)

    reserve.spend(write)
    reserve.hold(2 * size // _RESERVE_STEP * _RESERVE_STEP)


def read_document(folder: Folder, name: str, kind: str) -> dict[str, Any] | None:
    """Returns a document's verified data, or None if there is no such file."""
    raw = folder.read(name)
    if raw is None:
        return None
    path = f"{folder.path}/{name}"
    try:
        document = json.loads(raw)
        if not isinstance(document, dict) or document.get("format") != f"shardwell {kind}":
            raise damaged(path, f"it is not a Shardwell {kind} file")
        version, data = document.get("version"), document.get("data")
        latest = _VERSIONS.get(kind, VERSION)
        if isinstance(version, int) and version > latest:
            raise too_new(path, version, latest)
        if version not in range(1, latest + 1) or not isinstance(data, dict):
            raise damaged(path, "it has no format version or no data")
        if document.get("checksum") != _checksum(_encode(data)):
            raise damaged(path, "its checksum does not match")
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from error
    return data


def field(data: dict[str, Any], key: str, kind: type) -> Any:
    """Returns `data[key]`, which must be a `kind` and not negative. Use it under `parsing`."""
    value = data[key]
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise ValueError(f"{key!r} cannot be {value!r:.40}")
    return value


def parse_record(data: dict[str, Any], kind: type[_Record]) -> _Record:
    """Builds a dataclass of plain values, checking each as `field` does.

    `codec.from_data` would convert a value of the wrong type, which in a file is damage.
    """
    types: dict[str, Any] = {item.name: item.type for item in dataclasses.fields(kind)}
    return kind(**{key: field(data, key, wanted) for key, wanted in types.items()})


def _encode(data: dict[str, Any]) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def _checksum(body: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(body)
