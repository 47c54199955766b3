"""What a checkpoint's manifest says about the cluster that saved it."""

from dataclasses import dataclass
from typing import Any, Self

from ps.layout import BUCKETS, SPREAD, Layout
from ps.optim.data import as_first_released
from ps.protocol.catalog import StoreRecord
from ps.protocol.spec import Spec
from ps.storage.fs.documents import field

_OPTIONAL = ("started", "averaged")  # A record has these keys only if they are not 0.


@dataclass(frozen=True)
class CheckpointState:
    """Everything in a checkpoint but its rows.

    Users hand us these files, so reading checks each value's type and range and converts none.
    """

    cluster: str
    checkpoint_generation: int
    shards: int
    layout: Layout
    parameters: dict[str, StoreRecord]
    # A shard without a log could not write its own snapshot. A restart would take that shard back
    # to older rows than these, so an increment cannot rely on their tags.
    ahead_of_state: bool = False
    namespace: str = ""  # The one that was saved. The specs have none, so that any can restore it.
    # An increment has all the rows of these, and what its bases hold of them does not count.
    whole: frozenset[str] = frozenset()
    partial: bool = False  # It was saved with `names`, and the namespace had others too.

    @property
    def version(self) -> int:
        """The lowest format version that can express it."""
        plain = all(
            not (one.started or one.averaged or one.spec.origin or one.spec.dormant)
            and (not (rule := one.spec.optimizer) or rule == as_first_released(rule))
            for one in self.parameters.values()
        )
        return 1 if plain and not self.whole else 2

    def to_json(self) -> dict[str, Any]:
        return {
            "cluster": self.cluster,
            "era": self.checkpoint_generation,
            "shards": self.shards,
            "layout": self.layout.to_json(),
            "parameters": {name: _record_to_json(one) for name, one in self.parameters.items()},
            **({"ahead_of_state": True} if self.ahead_of_state else {}),
            **({"namespace": self.namespace} if self.namespace else {}),
            **({"whole": sorted(self.whole)} if self.whole else {}),
            **({"partial": True} if self.partial else {}),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Call this under `parsing`, which reports whatever it raises as damage."""
        shards, parameters = field(data, "shards", int), field(data, "parameters", dict)
        return cls(
            field(data, "cluster", str),
            field(data, "era", int),
            shards,
            _read_layout(field(data, "layout", dict), shards),
            {name: _read_record(one, name, shards) for name, one in parameters.items()},
            "ahead_of_state" in data and field(data, "ahead_of_state", bool),
            field(data, "namespace", str) if "namespace" in data else "",
            frozenset(field(data, "whole", list) if "whole" in data else ()),
            "partial" in data and field(data, "partial", bool),
        )


def _record_to_json(record: StoreRecord) -> dict[str, Any]:
    return {
        **record.entry.to_json(),
        "step": record.step,
        "sum": record.sum,
        "sparse": record.sparse,
        "rows": record.rows,
        **{key: getattr(record, key) for key in _OPTIONAL if getattr(record, key)},
    }


def _read_record(data: dict[str, Any], name: str, shards: int) -> StoreRecord:
    spec = Spec.from_json(field(data, "spec", dict))
    home = SPREAD if data["home"] == SPREAD else field(data, "home", int)
    if spec.qualified_name != name or spec.namespace or home >= shards:
        raise ValueError(f"{name!r:.40} has another's spec, or lives on no shard")
    return StoreRecord(
        spec,
        home,
        rows=field(data, "rows", int),
        step=field(data, "step", int),
        sum=None if data["sum"] is None else field(data, "sum", float),
        sparse=None if data["sparse"] is None else field(data, "sparse", bool),
        **{key: field(data, key, int) for key in _OPTIONAL if key in data},
    )


def _read_layout(data: dict[str, Any], shards: int) -> Layout:
    """Checks the runs before they are expanded, since a huge length would use up all memory."""
    field(data, "version", int)
    runs = field(data, "runs", list)
    if not (
        field(data, "shards", int) == shards <= BUCKETS
        and all(type(owner) is int and 0 <= owner < shards and size > 0 for owner, size in runs)
        and sum(size for _, size in runs) == BUCKETS
    ):
        raise ValueError("its map does not give each bucket to one of its shards")
    return Layout.from_json(data)
