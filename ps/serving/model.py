"""What a model server has: its tables and parameters, and the lock under which they change."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from ps.errors import NotFoundError
from ps.layout import SPREAD
from ps.protocol.catalog import Entry
from ps.protocol.locks import ReadWriteLock
from ps.protocol.parts import check_roles
from ps.protocol.spec import Spec
from ps.storage.checkpoint.loaded import Loaded

_PLANS = 256

Names = tuple[str, ...]


@dataclass(eq=False)
class Served:
    """One table or parameter of a model. Its fields change only under the model's write lock."""

    spec: Spec
    # This tells its rows from those that have had the name before, as before a restore. It is the
    # same on every server that has them, so that a client can turn from one to another.
    origin: str
    store: Loaded
    step: int = 0

    @property
    def entry(self) -> Entry:
        """What clients are told of it.

        A client refuses a name whose `created` changes, and carries on if only `restored` does. So
        the first depends on the shape alone.
        """
        spec = self.spec
        return Entry(spec, SPREAD, _serial(f"{spec.is_table} {spec.shape}"), _serial(self.origin))


class Plan(NamedTuple):
    """What is the same for every pull with the same names."""

    listed: list[Served]
    whole: list[Served]
    bagged: list[Served]
    widths: list[int]
    whole_size: int
    bag_widths: list[int]


@dataclass(eq=False)
class Catalog:
    """The names that are served together. It is replaced as a whole."""

    served: Mapping[str, Served]
    checkpoint: str = ""  # The id of the checkpoint that they come from, if they do.
    attachment: bytes = b""
    version: int = 0
    _plans: dict[tuple[Names, Names, Names], Plan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.entries = {name: one.entry for name, one in self.served.items()}

    def get(self, name: str) -> Served:
        if name not in self.served:
            raise NotFoundError(f"this server has nothing called {name!r}")
        return self.served[name]

    def plan(self, *key: *tuple[Names, Names, Names]) -> Plan:
        """Takes the names that are listed, those that are wanted whole, and those of bags."""
        if (plan := self._plans.get(key)) is None:
            listed, whole, bagged = ([self.get(name) for name in names] for names in key)
            check_roles(*([one.spec for one in some] for some in (listed, whole, bagged)))
            widths, bag_widths = ([one.spec.width for one in some] for some in (listed, bagged))
            size = sum(one.spec.rows * one.spec.width for one in whole)
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(listed, whole, bagged, widths, size, bag_widths)
        return plan


class Model:
    """One thread writes it, and any number read it. A pull holds `lock` for reading throughout."""

    def __init__(self) -> None:
        self.lock = ReadWriteLock()
        self.catalog: Catalog | None = None  # There is none until the first is complete.

    def publish(self, catalog: Catalog) -> None:
        """Serves another catalog, from the next pull on."""
        old = self.catalog  # It is freed only after the lock, because that takes a while.
        # As a time, a version is unlike any other server's, and rises through a restart.
        catalog.version = max(int(time.time() * 1e9), old.version + 1 if old else 1)
        with self.lock.writing():
            self.catalog = catalog


def _serial(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode()) | 1
