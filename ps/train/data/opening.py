"""Tells a file's format, and matches its columns with the options or with a model's schema."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ps.errors import InvalidError
from ps.train.data.delimited import DelimitedReader
from ps.train.data.encodings import decode_any
from ps.train.data.files import File
from ps.train.data.header import CRITEO_COUNTS, CRITEO_HASHES, find_header, no_such_column
from ps.train.data.libsvm import LibsvmReader, is_libsvm
from ps.train.data.options import DEFAULT_LABEL, ReadOptions, column_name, natural_order
from ps.train.data.parquet import ParquetReader
from ps.train.data.reader import FileReader, Selection
from ps.train.data.schema import Schema
from ps.train.data.text import Text

# The first bytes of kinds of file that are not read, and what to tell the user.
_UNREAD: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "this is a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook; save it as CSV",
    b"ARROW1": "this is an Arrow file; save it as Parquet",
    (b'{"', b'[{"'): "this is JSON; save it as CSV or Parquet",
    b"version https://git-lfs": "this is a Git LFS pointer; fetch the data with `git lfs pull`",
}


def open_reader(
    file: File, options: ReadOptions, label: str, features: Sequence[str]
) -> FileReader:
    """The reader for this file's format. `features` are the columns to expect, if known."""
    start = file.start(512)
    if not start:
        raise file.error("the file is empty")
    for magic, cause in _UNREAD.items():
        if start.startswith(magic):
            raise file.error(cause)
    if start[257:262] == b"ustar":
        raise file.error("this is a tar archive; unpack it")
    if options.format == "parquet" or (start.startswith(b"PAR1") and options.format is None):
        if file.is_compressed():
            raise file.error("Parquet compresses itself; unpack the file")
        reader: FileReader = ParquetReader(file)
    else:
        reader = _open_text(Text(file, options.encoding), options, label, features)
    _check_names(reader, options)
    return reader


def label_columns(file: File, options: ReadOptions, schema: Schema | None) -> tuple[str, ...]:
    """The labels that the options mean. A column whose own name has a comma is one label."""
    labels = options.labels
    if schema and options.label == DEFAULT_LABEL:
        return schema.labels
    if len(labels) > 1:
        with suppress(InvalidError):
            reader = open_reader(file, options, options.label, ())
            if options.label in reader.columns and not isinstance(reader, LibsvmReader):
                labels = (options.label,)
    if len(set(labels) - {""}) < len(labels):
        raise InvalidError(f"--label {options.label} must name each of its columns once")
    if schema and (len(labels) != len(schema.labels) or _is_reordered(labels, schema.labels)):
        raise InvalidError(
            f"the model predicts {', '.join(schema.labels)}: give --label a column for each, in "
            "that order"
        )
    return labels


def _is_reordered(given: Sequence[str], own: Sequence[str]) -> bool:
    return any(name in own and name != its for name, its in zip(given, own, strict=True))


def _open_text(text: Text, options: ReadOptions, label: str, features: Sequence[str]) -> FileReader:
    first_lines = text.first_lines()
    lines = [decode_any(line) for line in first_lines]
    if lines and "\0" in lines[0]:
        raise text.file.error("this is not text, or it needs another --encoding", "line 1")
    unstated = options.format is None and options.delimiter is None and not options.columns
    if options.format in ("libsvm", "libfm") or (unstated and is_libsvm(lines)):
        return LibsvmReader(text, lines, label, features)
    header = find_header(text.file, lines, options, label, features)
    return DelimitedReader(text, first_lines, header, options.quotes)


def _check_names(reader: FileReader, options: ReadOptions) -> None:
    if unnamed := [str(place + 1) for place, name in enumerate(reader.columns) if not name]:
        reader.notes.add("unnamed", f"ignored column {', '.join(unnamed)}, which has no name")
    for name in re.findall(r"([^/=]+)=[^/]*/", reader.file.name):
        if column_name(name) not in reader.columns:
            reader.notes.add(f"folder {name}", f"{name}= in the path is not read as a column")
    for name, count in Counter(reader.columns).items():
        if name and count > 1 and name not in options.ignore:
            raise reader.file.error(
                f"{count} columns are called {name!r} (letter case and spaces do not count); "
                "rename them. If there is no header, name the columns with --columns"
            )


def infer_schema(readers: list[FileReader], options: ReadOptions, labels: Sequence[str]) -> Schema:
    """The schema of a new model: the first file's columns, in the roles that the options give."""
    reader = readers[0]
    for option in ("numeric", "multi", "ignore"):
        for name in getattr(options, option):
            if not any(name in other.columns for other in readers):
                raise reader.file.error(f"--{option}: {no_such_column(name, reader.columns)}")
    weighted = isinstance(reader, LibsvmReader)
    if weighted and (options.numeric or options.multi or options.ignore):
        raise reader.file.error("--numeric, --multi and --ignore do not apply to libSVM files")
    used = set(reader.columns) - {"", *labels, *options.ignore, options.weight or ""}
    numeric = set(options.numeric)
    if not numeric and set(reader.columns) >= {*CRITEO_COUNTS, *CRITEO_HASHES}:
        numeric = used.intersection(CRITEO_COUNTS).difference(options.multi)
    if not used:
        raise reader.file.error("no column is left to learn from besides the label")
    return Schema(
        label=labels[0],
        categorical=natural_order(used - numeric),
        numeric=natural_order(numeric),
        ignored=natural_order(set(options.ignore)),
        multi=natural_order(set(options.multi)),
        multi_separator=options.multi_separator,
        weighted=weighted,
        more_labels=tuple(labels[1:]),
        weight=options.weight,
    )


def check_columns(reader: FileReader, given: Selection, origin: str | None) -> None:
    """Refuse a file whose columns do not fit the schema.

    `origin` is the file that the schema was inferred from, or None if it is a model's.
    """
    schema = given.schema
    if schema.weighted != isinstance(reader, LibsvmReader):
        raise reader.file.error("libSVM files and files with columns cannot be used together")
    for name in schema.features:
        if name not in reader.columns:
            owner = f"{origin} has" if origin else "the model was trained with"
            raise reader.file.error(f"{no_such_column(name, reader.columns)}, but {owner} it")
    known = {"", *given.columns, *schema.ignored}
    if extra := ", ".join(repr(name) for name in reader.columns if name not in known):
        if origin:
            raise reader.file.error(f"{origin} has no column {extra}; add it there or --ignore it")
        reader.notes.add("extra", f"ignored {extra}, which the model was not trained with")
