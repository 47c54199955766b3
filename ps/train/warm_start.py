"""`--init-from`: works out what a new run can keep of an earlier model, and brings that over."""

import math
import os
import re
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ps.arrays import Floats
from ps.errors import ConflictError, InvalidError
from ps.storage.checkpoint.manifest import Checkpoint, commit_checkpoint
from ps.storage.chunks import Chunk, ChunkWriter
from ps.storage.fs.opener import open_folder
from ps.train.custom import ColumnEmbedding
from ps.train.data import Batch, Schema
from ps.train.model_config import ModelConfig
from ps.train.model_folder import RunState
from ps.train.models import Axes, ClickModel, Model, build
from ps.train.outline import TRIAL_ROWS, Outline, buffers_in, local_entries, try_out

if TYPE_CHECKING:
    from ps.client.client import Client

_PROBE = "probe"
_REPORTED = {
    "added_columns": "New columns",
    "dropped_columns": "Columns that are gone",
    "changed_columns": "Columns that are now read in another way",
    "kept": "Kept",
    "reshaped": "Kept for the columns that remain, and zero for new ones",
    "afresh": "Begun afresh",
    "dropped": "Dropped",
}


class WarmStart:
    """Sorts the new model's parts into those that are kept, reshaped, or begun afresh."""

    def __init__(self, folder: Path, model_config: ModelConfig, schema: Schema) -> None:
        self._earlier = earlier = RunState.read(folder)
        if earlier.schema.weighted != schema.weighted:
            raise ConflictError(f"{folder} was trained on another kind of file: only one is libSVM")
        self.path = folder.absolute() / earlier.checkpoint
        self._checkpoint = Checkpoint.open(str(self.path))
        self._model_config, self._schema = model_config, schema
        self._records = self._checkpoint.manifest.state.parameters
        old: Any = None
        if not model_config.is_custom:  # Its checkpoint has the whole namespace.
            old = build(earlier.model_config, earlier.schema)
            own = Outline.of(old).shapes
            self._records = {name: one for name, one in self._records.items() if name in own}
        saved = {name: tuple(record.spec.shape) for name, record in self._records.items()}
        saved |= {k: tuple(getattr(v, "shape", ())) for k, v in local_entries(self.path).items()}
        self._module = module = build(model_config, schema)
        outline = Outline.of(module)
        self._shapes = shapes = outline.shapes
        self._layers = shapes.keys() - outline.tables.keys()
        relabelled = self._depending_on("more_labels")
        moved = relabelled | self._depending_on("categorical") | self._depending_on("numeric")
        self.kept = [n for n in shapes if shapes[n] == saved.get(n) and n not in moved]
        self._axes: dict[str, tuple[Axes, Axes]] = {}  # Each has the old axes and the new.
        if old is not None and isinstance(module, ClickModel):
            for name, axes in module.axes().items():
                if name in shapes and name in saved and name not in {*self.kept, *relabelled}:
                    self._axes[name] = old.axes()[name], axes
        self._dropped = [name for name in saved if name not in shapes]
        if not (self.kept or self._axes):
            raise ConflictError(f"no table or layer of the model in {folder} fits this one")

    @property
    def keeps_state(self) -> bool:
        """Whether the optimizer's state means the same to this run's."""
        return self._earlier.model_config.optimizer == self._model_config.optimizer

    @property
    def updates(self) -> int:
        """How many the earlier model has had."""
        return max(record.step for record in self._records.values())

    @property
    def buffers(self) -> bytes:
        return buffers_in(self.path, self.kept)

    def report(self) -> dict[str, Any]:
        """Returns its part of `--json`."""
        old, new = _roles(self._earlier.schema), _roles(self._schema)
        return {
            "added_columns": [name for name in new if name not in old],
            "dropped_columns": [name for name in old if name not in new],
            "changed_columns": [name for name in new if old.get(name, new[name]) != new[name]],
            "kept": self.kept,
            "reshaped": list(self._axes),
            "afresh": [name for name in self._shapes if name not in (*self.kept, *self._axes)],
            "dropped": self._dropped,
            "optimizer_state": "kept" if self.keeps_state else "afresh",
        }

    def lines(self) -> list[str]:
        """Returns the report for people."""
        report, config = self.report(), self._model_config
        listed = [f"{text}: {', '.join(report[k])}" for k, text in _REPORTED.items() if report[k]]
        state = "is kept with them" if self.keeps_state else "begins afresh for each new rule"
        listed.append(f"The optimizer's state {state}, and the rate is {config.lr:g}.")
        return [f"Continuing from {self.path}.", *(f"  {line}" for line in listed)]

    def bring_over(self, client: "Client", scratch: Path, *, is_restored: bool) -> None:
        """Leaves the cluster with just what is kept. `is_restored` says that it has all so far.

        The shards must be able to read `scratch`, in which this may put a folder for a moment.
        """
        kept = [name for name in self.kept if name in self._records]
        if kept and not is_restored:
            client.restore(self.path, names=kept)
        if self._axes:
            with tempfile.TemporaryDirectory(prefix=".reshaped-", dir=scratch) as path:
                os.chmod(path, 0o755)  # The shards may be another user's.
                self._write_reshaped(Path(path))
                client.restore(path)
        held = set(client.parameters())
        ours = held if is_restored else held & {*self._records, *self._shapes}
        if unwanted := sorted(ours.difference(kept, self._axes)):
            client.drop(*unwanted)

    def _depending_on(self, role: str) -> set[str]:
        """Returns the parts that depend on the columns of that role, if those have changed.

        An equal shape proves nothing, as one column may have come and another gone. So it builds
        the model with one more, and sees which parts grow, and which numbered series get longer.
        """
        old, new = self._earlier.schema, self._schema
        relabelled = role == "more_labels" and new.more_labels and old.label != new.label
        if getattr(old, role) == getattr(new, role) and not relabelled:
            return set()
        more: dict[str, Any] = {role: (*getattr(new, role), _PROBE)}
        schema, is_custom = replace(new, **more), self._model_config.is_custom
        try:
            model = Model(self._model_config, schema)
            probed = Outline.of(model.module).shapes
            try_out(model, _blank_batch(schema))
        except InvalidError:  # The user's class takes only so many columns.
            return self._layers
        series = {_unnumbered(name) for name in probed.keys() - self._shapes.keys()}
        found = {
            name
            for name, shape in self._shapes.items()
            if probed.get(name) != shape or _unnumbered(name) in series
        }
        # A user's class that reads columns by their places may do so without growing.
        by_name = role == "categorical" and not any(
            isinstance(one, ColumnEmbedding) for one in self._module.modules()
        )
        return self._layers if is_custom and not (found or by_name) else found

    def _write_reshaped(self, path: Path) -> None:
        """Only a checkpoint can give the shards an optimizer's state, so this writes one."""
        folder, id_, records = open_folder(str(path)), secrets.token_hex(8), {}
        writer = ChunkWriter(folder, id_, 0, sync=True)
        for name, axes in self._axes.items():
            record = self._records[name]
            spec = replace(record.spec, shape=self._shapes[name])
            chunks = list(self._checkpoint.chunks(lambda _, entry, own=name: entry.name == own))  # type: ignore[misc]
            chunks.sort(key=lambda chunk: int(chunk.tensors["start"][0]))
            tensors: dict[str, Any] = {"start": np.zeros(1, np.int64)}
            for column in spec.columns:
                values = np.concatenate([chunk.tensors[column] for chunk in chunks])
                values = _rearranged(values.reshape(record.spec.shape), *axes)
                tensors[column] = values.reshape(spec.rows, math.prod(spec.shape[1:]))
            writer.write(Chunk(name, "range", tensors))
            records[name] = replace(record, spec=spec, rows=spec.rows, home=0)
        manifest = self._checkpoint.manifest
        state = replace(manifest.state, parameters=records, whole=frozenset())
        commit_checkpoint(
            folder, replace(manifest, id=id_, state=state, chunks=writer.finish(), base=None)
        )


def _rearranged(values: Floats, old: Axes, new: Axes) -> Floats:
    """Moves what both have to its new place along the last axes. New places get zeros."""
    for axis, (before, after) in enumerate(zip(old, new, strict=True), -len(new)):
        places = {key: place for place, key in enumerate(before)}
        padded = np.insert(values, len(before), 0, axis)
        values = padded.take([places.get(key, len(before)) for key in after], axis)
    return np.ascontiguousarray(values)


def _roles(schema: Schema) -> dict[str, str]:
    return {name: role for name, role in schema.describe() if name not in schema.ignored}


def _blank_batch(schema: Schema) -> Batch:
    columns, rows = len(schema.categorical), TRIAL_ROWS
    weights = [np.ones(rows, np.float32) if schema.weighted else None] * columns
    numeric = np.zeros((rows, len(schema.numeric)), np.float32)
    return Batch(None, numeric, [np.arange(rows)] * columns, [None] * columns, weights)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)
