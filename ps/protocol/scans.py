"""What a scan of a cluster and a scan of a checkpoint share: their arguments and their batches."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ps.arrays import Floats, Ints
from ps.protocol.spec import Spec
from ps.slices import as_flag, as_integer

ScanBatch: TypeAlias = tuple[Ints, Floats] | tuple[Ints, Floats, dict[str, Floats]]

BATCH_BYTES = 4 << 20  # This is the size of a batch unless the user gives its rows,
_MOST_BYTES = 64 << 20  # and this is the most that it has even then.


class ScanPlan:
    """The columns that a scan reads, and the most rows in each of its batches."""

    def __init__(self, spec: Spec, state: Any, source: str, batch_rows: Any) -> None:
        spec.check_table("scan")
        self.spec, self._state = spec, as_flag(state, "state")
        self.columns = [spec.column_of(source), *(spec.symbols.values() if state else ())]
        size = 8 + 4 * sum(spec.columns[column] for column in self.columns)
        rows = BATCH_BYTES // size
        if batch_rows is not None:
            rows = min(as_integer(batch_rows, "batch_rows", 1, 2**62), _MOST_BYTES // size)
        self.batch_rows = max(rows, 1)

    def batch(self, ids: Ints, values: Sequence[Floats]) -> ScanBatch:
        """Returns what the user gets for these rows, given their `columns`."""
        if not self._state:
            return ids, values[0]
        pairs, per_row = zip(self.spec.symbols.items(), values[1:], strict=True), self.spec.per_row
        state = {key: own[:, 0] if column in per_row else own for (key, column), own in pairs}
        return ids, values[0], state
