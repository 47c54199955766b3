"""A set of files, read as batches."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ps.arrays import NO_INTS
from ps.errors import InvalidError
from ps.train.data.advice import advise
from ps.train.data.arrange import arrange
from ps.train.data.batch import Batch, regroup
from ps.train.data.blocks import BlockIndex, Spool, concatenate, piece_starts, read_pieces
from ps.train.data.files import File, find_files
from ps.train.data.header import no_such_column
from ps.train.data.libsvm import LibsvmReader
from ps.train.data.numbers import Notation, shown_decimal
from ps.train.data.opening import check_columns, infer_schema, label_columns, open_reader
from ps.train.data.options import ReadOptions, column_name
from ps.train.data.reader import BadLabelError, FileReader, Selection
from ps.train.data.records import LINE, OFFSET, Rows
from ps.train.data.schema import Schema
from ps.train.data.shuffle import Share, Window, rows_per_block, windows
from ps.train.data.text import CHUNK_BYTES, counted

Part: TypeAlias = tuple[FileReader, Rows]

_SAMPLE_ROWS = 5000
_NAME_THE_LABEL = (
    ". Name the label with --label or, if there is no header, all columns with --columns"
)


class Dataset:
    """Files read as one table, in batches that workers share out among themselves.

    Make one with `open`. It can be pickled; call `count` first, so that workers need not.
    """

    def __init__(
        self, readers: list[FileReader], selection: Selection, shuffle_rows: int, need_label: bool
    ) -> None:
        self.schema = selection.schema
        self._readers, self._selection, self._shuffle_rows = readers, selection, shuffle_rows
        self._indexes: list[BlockIndex] = []
        self._need_label, self._spool = need_label, Spool()
        self._total_weight = 0.0

    @classmethod
    def open(
        cls,
        patterns: Sequence[str | os.PathLike[str]],
        options: ReadOptions | None = None,
        schema: Schema | None = None,
        *,
        need_label: bool = True,
    ) -> "Dataset":
        """Look at the start of each file that these paths, globs or folders name.

        With a `schema`, columns are read as it says. Without `need_label`, batches have labels
        only if all rows have good ones.
        """
        options = options or ReadOptions()
        first, *others = find_files([patterns] if isinstance(patterns, str) else patterns)
        labels = label_columns(first, options, schema)
        weight = options.weight or (schema.weight if schema else None)
        group = options.group if schema else None
        features = schema.features if schema else ()
        readers = [open_reader(first, options, labels[0], features)]
        origin = None if schema else first.name
        features = features or tuple(
            name for name in readers[0].columns if name not in ("", *labels)
        )
        readers += [open_reader(file, options, labels[0], features) for file in others]
        for reader in readers:
            if isinstance(reader, LibsvmReader) and (weight or len(labels) > 1):
                raise reader.file.error("a libSVM row has one label, and no column for --weight")
            _require(reader, labels if need_label else (), _NAME_THE_LABEL)
            _require(reader, [weight] if need_label or options.weight else (), ", for --weight")
            _require(reader, [group], ", for --gauc")
        schema = schema or infer_schema(readers, options, labels)
        selection = Selection(schema, labels, weight, group)
        for reader in readers:
            check_columns(reader, selection, origin)
        if not all(label in reader.columns for reader in readers for label in labels):
            selection = Selection(schema, ())
        elif weight and (lacking := [one for one in readers if weight not in one.columns]):
            lacking[0].notes.add("weight", f"has no {weight!r}, so all rows weigh the same")
            selection = replace(selection, weight=None)
        for reader in readers:
            _sample(reader, selection, options, training=bool(origin) and reader is readers[0])
        return cls(readers, selection, options.shuffle_rows, need_label)

    @property
    def files(self) -> list[File]:
        return [reader.file for reader in self._readers]

    @property
    def columns(self) -> tuple[str, ...]:
        """The named columns that all files have, in the first file's order; `keep` takes them."""
        names = dict.fromkeys(filter(None, self._readers[0].columns))
        return tuple(name for name in names if all(name in s.columns for s in self._readers))

    @property
    def notes(self) -> list[str]:
        """What a user should know about how the files are read. `count` may add to it."""
        files: dict[str, list[str]] = {}
        for reader in self._readers:
            for note in reader.notes.topics.values():
                files.setdefault(note, []).append(reader.file.name)
        return [
            f"{name}{' and ' + counted(len(more), 'more file') if more else ''}: {note}"
            for note, (name, *more) in files.items()
        ]

    def count(self) -> int:
        """The number of rows. The first call reads them all, and raises on a bad one."""
        if not self._indexes:
            try:
                self._indexes = self._check_all()
            except BadLabelError:
                if self._need_label:
                    raise
                self._selection = Selection(self.schema, ())
                self._indexes = self._check_all()
        return sum(index.rows for index in self._indexes)

    def mean_weight(self) -> float:
        """That of the rows, or 1 if they have none."""
        rows = self.count()
        return self._total_weight / rows if self._selection.weight else 1.0

    def batches(
        self,
        batch_size: int,
        *,
        rank: int = 0,
        workers: int = 1,
        seed: int | None = None,
        skip: int = 0,
        keep: Sequence[str] = (),
        whole_batches: bool = False,
    ) -> Iterator[Batch]:
        """One worker's batches of one epoch, after the first `skip`; in file order with no seed.

        The workers' n-th batches together are the n-th batch of one worker with `workers` times
        the batch size. No batch is empty, so some workers may have one batch fewer than others.
        The rows are dealt out one by one. With `whole_batches`, the workers take a single worker's
        batches in turn, so only one batch is short. `keep` names columns to return as text too.
        """
        if batch_size < 1 or skip < 0 or not 0 <= rank < workers:
            raise InvalidError(
                "batches need batch_size >= 1, skip >= 0 and 0 <= rank < workers, not "
                f"{batch_size=}, {skip=}, {rank=} and {workers=}"
            )
        for reader in self._readers:
            for name in keep:
                if column_name(name) not in filter(None, reader.columns):
                    raise reader.file.error(no_such_column(name, reader.columns))
        if self._selection.labels and not self._need_label:
            self.count()  # Counting finds out whether every row has a good label.
        selection = replace(self._selection, keep=tuple(keep))
        run = batch_size if whole_batches else 1
        share = Share(skip * batch_size * workers + rank * run, workers, run)
        if seed is None:
            parts = self._in_order(selection, share)
        else:
            order = windows(self.count(), self._shuffle_rows, seed, share)
            parts = (self._shuffled(window, selection) for window in order)
        return regroup(_one_ahead(parts), batch_size)

    def _check_all(self) -> list[BlockIndex]:
        indexes, total, self._total_weight = [], 0, 0.0
        for reader in self._readers:
            indexes.append(self._check(reader, total))
            total += indexes[-1].rows
        if not total:
            raise self._readers[0].file.error("there are no rows below the header")
        if (weight := self._selection.weight) and not self._total_weight:
            raise self._readers[0].file.error(f"every weight in column {weight!r} is 0")
        return indexes

    def _check(self, reader: FileReader, first: int) -> BlockIndex:
        """Convert every row of a file that follows `first` rows, and index its pieces."""
        block_rows, count = rows_per_block(self._shuffle_rows), 0
        offsets, lines = [], [NO_INTS]
        for rows in reader.rows(self._selection):
            if (weights := reader.convert(rows, self._selection).row_weights) is not None:
                self._total_weight += float(weights.sum(dtype=np.float64))
            if reader.seekable:
                starts = piece_starts(first, count, len(rows), block_rows)
                offsets.append(rows[OFFSET].to_numpy()[starts])
                lines.append(rows[LINE].to_numpy()[starts])
            count += len(rows)
        if not count:
            reader.notes.add("empty", "has no rows")
        ends = np.concatenate([*offsets, [reader.file.size]])
        return BlockIndex(first, count, block_rows, ends, np.concatenate(lines))

    def _in_order(self, selection: Selection, share: Share) -> Iterator[Batch]:
        start = 0
        for reader, rows in self._all_rows(selection):
            if len(own := share.within(start, len(rows))):
                yield reader.convert(rows if len(own) == len(rows) else rows.take(own), selection)
            start += len(rows)

    def _shuffled(self, window: Window, selection: Selection) -> Batch:
        """Convert the worker's rows in the order they are stored, then put them in the window's."""
        is_own = np.zeros(window.size, bool)
        is_own[window.rows] = True
        own = self._chosen(self._window_rows(window, selection), is_own)
        stored = (reader.convert(rows, selection) for reader, rows in _gathered(own))
        return arrange(stored, np.argsort(window.rows))

    def _chosen(self, parts: Iterable[Part], wanted: NDArray[np.bool_]) -> Iterator[Part]:
        """The rows that `wanted` marks. It has one flag for each row of all `parts`."""
        for reader, rows in parts:
            mask, wanted = wanted[: len(rows)], wanted[len(rows) :]
            if len(mask) < len(rows):
                raise reader.file.changed()
            if mask.any():
                yield reader, rows if mask.all() else rows.filter(mask)
        if len(wanted):
            raise self._readers[-1].file.changed()

    def _all_rows(self, selection: Selection) -> Iterator[Part]:
        return ((reader, rows) for reader in self._readers for rows in reader.rows(selection))

    def _window_rows(self, window: Window, selection: Selection) -> Iterator[Part]:
        if window.blocks is None:
            yield from self._all_rows(selection)
            return
        for reader, index in zip(self._readers, self._indexes, strict=True):
            if not len(pieces := index.pieces(window.blocks)):
                continue
            if reader.seekable:
                parts = read_pieces(reader, index, pieces)
            else:
                parts = self._spool.read_pieces(reader, index, pieces, selection)
            yield from ((reader, rows) for rows in parts)


def _require(reader: FileReader, names: Iterable[str | None], advice: str) -> None:
    for name in filter(None, names):
        if name not in reader.columns:
            raise reader.file.error(no_such_column(name, reader.columns) + advice)


def _sample(reader: FileReader, selection: Selection, options: ReadOptions, training: bool) -> None:
    """From a file's first rows, settle how it writes numbers and note doubtful columns."""
    if options.decimal:
        reader.notation = Notation(options.decimal, certain=True)
    if (rows := next(reader.rows(selection), None)) is None:
        return
    cells = reader.cells(rows[:_SAMPLE_ROWS], selection.columns)
    numeric = [cells[name] for name in (*selection.schema.numeric, selection.weight) if name]
    texts = (v for c in numeric if c.type == pa.string() for v in c.unique().to_pylist())
    if not reader.notation.certain and (decimal := shown_decimal(texts)):
        reader.notation = Notation(decimal, certain=True)
        if decimal == ",":
            reader.notes.add("decimal", "numbers have a decimal comma")
    for topic, note in advise(cells, selection.schema, training):
        reader.notes.add(topic, note)


def _gathered(parts: Iterable[Part]) -> Iterator[Part]:
    """Join small parts of one file, to spread the cost of a conversion over more rows."""
    for reader, group in itertools.groupby(parts, key=lambda part: part[0]):
        held, size = [], 0
        for _, rows in group:
            held.append(rows)
            size += rows.get_total_buffer_size()
            if size >= CHUNK_BYTES:
                yield reader, concatenate(held)
                held, size = [], 0
        if held:
            yield reader, concatenate(held)


def _one_ahead(parts: Iterator[Batch]) -> Iterator[Batch]:
    """Prepare the next part on a thread while the caller trains on this one."""
    with ThreadPoolExecutor(1, "shardwell-reader") as pool:
        coming = pool.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = pool.submit(next, parts, None)
            yield part
