"""A checkpoint: a folder of chunks, and the manifest that names them and is written last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ps.errors import ConflictError, Error, NotFoundError, StorageError
from ps.protocol.catalog import ChunkEntry, StoreRecord
from ps.storage.checkpoint.state import CheckpointState
from ps.storage.chunks import ATTACHMENT, Chunk, parse_entry, prefix_of, read_chunks, remove_files
from ps.storage.fs import paths
from ps.storage.fs.documents import DRAFT, field, read_document, write_document
from ps.storage.fs.failures import NoAnswerError, damaged, parsing
from ps.storage.fs.folder import Folder, Opener
from ps.storage.fs.opener import open_folder
from ps.storage.wal.ownership import epochs

MANIFEST = "manifest.json"
_KIND = "checkpoint"


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. A checkpoint exists from when that file is in place."""

    id: str
    created: float  # In seconds since 1970.
    state: CheckpointState
    chunks: list[ChunkEntry]
    base: tuple[str, str] | None = None  # The absolute path and the id of an increment's base.

    @property
    def attachment(self) -> list[ChunkEntry]:
        """The pieces of the bytes that a worker has added, in order."""
        return [entry for entry in self.chunks if entry.kind == ATTACHMENT]

    @property
    def version(self) -> int:
        """The lowest format version that can express it."""
        return 3 if self.attachment else self.state.version

    def to_json(self, path: str) -> dict[str, Any]:
        """The base is stored relative to the checkpoint's `path`, so that both can be moved."""
        base = self.base and {
            "path": paths.relative(paths.absolute(self.base[0]), path),
            "id": self.base[1],
        }
        return {
            "id": self.id,
            "created": float(self.created),
            "base": base,
            "state": self.state.to_json(),
            "chunks": [entry.to_json() for entry in self.chunks],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], path: str) -> Self:
        state, base = CheckpointState.from_json(field(data, "state", dict)), data["base"]
        if not 0 <= field(data, "created", float) < 1e11:
            raise ValueError("its time of creation is no date")
        if base is not None:
            base = (
                paths.absolute(paths.join(path, field(base, "path", str))),
                field(base, "id", str),
            )
        chunks = [parse_entry(entry) for entry in field(data, "chunks", list)]
        return cls(field(data, "id", str), data["created"], state, chunks, base)


class Checkpoint:
    """A saved checkpoint, open for reading: its folder, its manifest and its chain of bases."""

    def __init__(self, folder: Folder, root: str | None, opener: Opener) -> None:
        self.folder = folder
        self.path = folder.path
        self._root = root
        self._opener = opener
        data = read_document(folder, MANIFEST, _KIND)
        if data is None:
            raise NotFoundError(f"there is no checkpoint at {self.path}: {_why_none(folder)}")
        with parsing(f"{self.path}/{MANIFEST}"):
            self.manifest = Manifest.from_json(data, self.path)

    @classmethod
    def open(cls, path: str, root: str | None = None, opener: Opener = open_folder) -> "Checkpoint":
        """Reads its manifest and those of its bases, all of which must lie in `root`."""
        return cls(opener(paths.resolve(path, root)), root, opener).chain[-1]

    @cached_property
    def chain(self) -> list["Checkpoint"]:
        """The full checkpoint, then each increment up to and including this one."""
        chain: list[Checkpoint] = [self]
        while base := chain[-1].manifest.base:
            if any(link.path == base[0] for link in chain):
                raise damaged(f"{chain[-1].path}/{MANIFEST}", "it is its own base")
            chain.append(chain[-1]._open_base(*base))
        return chain[::-1]

    def record(self, name: str) -> StoreRecord:
        """Describes one of its tables or parameters, or raises `NotFoundError`."""
        parameters = self.manifest.state.parameters
        if not isinstance(name, str) or name not in parameters:
            known = ", ".join(map(repr, list(parameters)[:10])) or "nothing"
            more = f" and {len(parameters) - 10} more" if len(parameters) > 10 else ""
            raise NotFoundError(f"{self.path} has no parameter {name!r}, only {known}{more}")
        return parameters[name]

    def links_of(self, name: str) -> list["Checkpoint"]:
        """Returns the end of the chain that makes up one name. Its first link has all the rows."""
        links: list[Checkpoint] = []
        for link in reversed(self.chain):
            state = link.manifest.state
            if name not in state.parameters:
                break
            links.append(link)
            if name in state.whole:
                break
        return links[::-1]

    def entries(self) -> Iterator[tuple["Checkpoint", list[ChunkEntry]]]:
        """Yields each link with those of its chunks that count, in the order to apply them in.

        Every link has the whole of the fixed-shape parameters and of the admission counts.
        """
        links = {name: self.links_of(name) for name in self.manifest.state.parameters}
        for link in self.chain:
            names = {name for name, own in links.items() if link in own}
            entries = [
                entry
                for entry in link.manifest.chunks
                if entry.name in names and (link is self or entry.kind not in ("range", "counts"))
            ]
            yield link, sorted(entries, key=lambda entry: entry.kind != "deleted")

    def chunks(
        self, wanted: Callable[[Manifest, ChunkEntry], bool] | None = None
    ) -> Iterator[Chunk]:
        """Yields the chunks of `entries`, verified."""
        for link, entries in self.entries():
            with link.reading():
                chosen = [e for e in entries if not wanted or wanted(link.manifest, e)]
                yield from read_chunks(link.folder, chosen)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps the reading of its chunks, so that a later save is not taken for damage."""
        try:
            yield
        except StorageError:
            if Checkpoint(self.folder, self._root, self._opener).manifest.id != self.manifest.id:
                raise StorageError(
                    f"a later save has replaced the checkpoint {self.path} since it was opened; "
                    "open it again"
                ) from None
            raise

    def verify(self) -> None:
        """Reads every file of the chain, and raises `StorageError` at the first bad one."""
        for link in self.chain:
            with link.reading():
                for _ in read_chunks(link.folder, link.manifest.chunks):
                    pass

    def _open_base(self, path: str, id: str) -> "Checkpoint":
        start = f"{self.path} holds only the changes since the checkpoint {path}"
        folder = self._opener(paths.resolve(path, self._root))
        try:
            base = Checkpoint(folder, self._root, self._opener)
        except NotFoundError:
            raise StorageError(f"{start}, but {path}/{MANIFEST} is missing; put it back") from None
        if base.manifest.id != id:
            raise StorageError(f"{start}, which a later save has replaced; put the old one back")
        return base


def commit_checkpoint(folder: Folder, manifest: Manifest, opener: Opener = open_folder) -> None:
    """Completes a save whose chunks are durable, replacing any checkpoint in the folder.

    Only one save at a time may use a folder: the chunks of all others are removed. `opener` opens
    an increment's bases, which may be in other stores.
    """
    _check_target(folder, manifest, opener)
    present, needed = set(folder.names()), {entry.file for entry in manifest.chunks}
    if absent := sorted(needed - present):
        raise StorageError(
            f"{folder.path}/{absent[0]} was written by a shard but is not to be seen from here; "
            "save to a folder that all nodes share, or to an fsspec URL"
        )
    try:
        data = manifest.to_json(folder.path)
        write_document(folder, MANIFEST, _KIND, data, version=manifest.version)
    except NoAnswerError as error:
        raise NoAnswerError(f"{error}; the checkpoint may yet turn out to be complete") from error
    remove_files(folder, [file for file in sorted(present - needed) if prefix_of(file)])


def discard(folder: Folder, id: str) -> None:
    """Removes the chunks of a failed save, unless it did get as far as its manifest."""
    with suppress(Error):
        # It is searched unparsed, so that another save's damaged manifest cannot keep these chunks.
        manifest = folder.read(MANIFEST) or b""
        files = [file for file in folder.names() if id in (prefix_of(file) or "")]
        remove_files(folder, [file for file in files if file.encode() not in manifest])


def list_checkpoints(
    path: str,
    opener: Opener = open_folder,
    on_damage: Callable[[StorageError], None] | None = None,
) -> list[Checkpoint]:
    """Returns the complete checkpoints at `path` and directly below it, oldest first."""
    top = opener(paths.absolute(path))
    found = {}
    for folder in [top, *(top.child(name) for name in top.names() if not prefix_of(name))]:
        try:
            found[folder.path] = Checkpoint(folder, None, opener)
        except NotFoundError:
            pass
        except StorageError as error:
            if on_damage:
                on_damage(error)
    return sorted(found.values(), key=lambda one: (one.manifest.created, one.path))


def prune(path: str, keep: int, prefix: str, opener: Opener = open_folder) -> None:
    """Of the saves whose names start with `prefix`, keeps only the newest `keep` complete ones.

    The bases of all that stay are kept too. No save to such a name may be under way.
    """
    top = opener(paths.absolute(path))
    # A symbolic link leads out of the folder, and its target is not ours to remove.
    children = {f"{top.path}/{name}": name for name in top.names() if name.startswith(prefix)}
    found = {one.path: one for one in list_checkpoints(path, opener)}
    ours = [place for place in found if place in children]
    doomed = ours[: max(0, len(ours) - keep)]
    staying = [place for place in found if place not in doomed]
    for place in staying:  # The list grows as bases are found.
        if place not in found:  # A chain may leave the folder and come back to it.
            if (elsewhere := _open_if_there(place, opener)) is None:
                continue
            found[place] = elsewhere
        base = found[place].manifest.base
        if base and base[0] not in staying:
            staying.append(base[0])
    doomed = [place for place in doomed if place not in staying]
    for place in reversed(doomed):  # An increment goes before its base.
        found[place].folder.remove(MANIFEST)
        found[place].folder.sync()  # A power cut must not bring it back without its chunks.
    for place, name in children.items():
        folder = top.child(name)
        names = folder.names() if folder.path == place else []
        if MANIFEST not in names and (names or place in doomed):
            if place not in doomed:  # An earlier prune may have died before its sync.
                folder.sync()
            remove_files(
                folder, [file for file in names if prefix_of(file) or file == MANIFEST + DRAFT]
            )
            if not folder.names():
                folder.remove_all()


def _open_if_there(path: str, opener: Opener) -> Checkpoint | None:
    """Returns None for a checkpoint that is gone or damaged, since its chain is broken anyway."""
    try:
        return Checkpoint(opener(path), None, opener)
    except NoAnswerError:
        raise
    except Error:
        return None


def _check_target(folder: Folder, manifest: Manifest, opener: Opener) -> None:
    """Refuses a save whose base has changed, or that would destroy files that are needed."""
    if manifest.base:
        chain = Checkpoint.open(manifest.base[0], opener=opener).chain
        if any(link.path == folder.path for link in chain):
            raise ConflictError(
                f"an increment cannot replace its own base {folder.path}; save to another path"
            )
        if chain[-1].manifest.id != manifest.base[1]:
            raise ConflictError(f"the base {manifest.base[0]} was replaced meanwhile; save again")
    if epochs(folder, "owner"):  # A shard's chunks would be taken for those of a failed save.
        raise ConflictError(f"{folder.path} holds a shard's own files; save to another folder")
    existing = folder.read(MANIFEST)
    if existing and f'"shardwell {_KIND}"'.encode() not in existing:
        raise ConflictError(
            f"{folder.path}/{MANIFEST} exists and is not a Shardwell checkpoint's; remove it or "
            "save to another folder"
        )


def _why_none(folder: Folder) -> str:
    """Explains why a folder holds no checkpoint, and what to do."""
    names = folder.names()
    if any(map(prefix_of, names)):
        return f"{MANIFEST} is missing, so its save did not finish or the file was lost"
    if inner := [name for name in names[-20:] if folder.child(name).exists(MANIFEST)]:
        return f"name one of those inside it, such as {folder.path}/{inner[-1]}"
    return f"it has no {MANIFEST}; give a path that was saved to"
