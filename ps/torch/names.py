"""Notices when a table or parameter that a model uses has been dropped, replaced or restored."""

from collections.abc import Iterable, Mapping

from ps.client.declarations import CatalogClient
from ps.errors import ConflictError, NotFoundError
from ps.protocol.catalog import Entry


class BoundNames:
    """Remembers the catalog entry that a model last took each of its names from.

    It compares those with the client's copy of the catalog, and so makes no request. The client
    learns of another client's edit with its next pull or push. A saved model never changes.
    """

    def __init__(self, client: object) -> None:
        self._catalog = catalog_of(client)
        self.bound: dict[str, Entry] = {}

    @property
    def entries(self) -> Mapping[str, Entry]:
        """The catalog as the client knows it. Each update of it is a new object."""
        return self._catalog.entries if self._catalog else self.bound

    def note(self, names: Iterable[str], entries: Mapping[str, Entry] | None = None) -> None:
        """Records that the model has the values of these names, as of that catalog or of now."""
        entries = self.entries if entries is None else entries
        self.bound.update({name: entries[name] for name in names if name in entries})

    def restored(self, names: Iterable[str]) -> list[str]:
        """Returns those of the names that a restore has changed since they were noted."""
        entries = self.entries
        pairs = ((name, self.bound.get(name), entries.get(name)) for name in names)
        return [name for name, old, new in pairs if old and new and _restores(new, old)]

    def changed_since(self, earlier: Mapping[str, Entry], names: Iterable[str]) -> bool:
        """Says whether any of the names was dropped or restored after the `earlier` catalog."""
        entries = self.entries
        return entries is not earlier and any(
            _serials(entries.get(name)) != _serials(earlier.get(name)) for name in names
        )

    def check(self, names: Iterable[str], *, refused: bool = False) -> None:
        """Raises if one of the names has been dropped, or now means something else.

        One that was dropped and then restored passes, unless the client has `refused` the call.
        """
        entries = self.entries
        for name in names:
            old, new = self.bound.get(name), entries.get(name)
            if old is new or old is None:
                continue
            if new is None:
                raise NotFoundError(
                    f"{name!r} has been dropped: take it out of the model, bring it back with"
                    " client.restore, or make a new ps.torch.Optimizer, which creates it afresh"
                )
            if new.created != old.created and (refused or not _restores(new, old)):
                raise ConflictError(
                    f"{name!r} has been dropped and created anew since the model was bound: to use"
                    " the new one, call ps.torch.bind(client, model) or make a new"
                    " ps.torch.Optimizer"
                )


def catalog_of(client: object) -> CatalogClient | None:
    """Returns a client's catalog, and None for a saved model."""
    catalog = getattr(client, "_catalog", None)
    return catalog if isinstance(catalog, CatalogClient) else None


def _restores(new: Entry, old: Entry) -> bool:
    fits = (new.spec.is_table, new.spec.shape) == (old.spec.is_table, old.spec.shape)
    return new.restored not in (0, old.restored) and fits


def _serials(entry: Entry | None) -> tuple[int, int] | None:
    return None if entry is None else entry.serials
