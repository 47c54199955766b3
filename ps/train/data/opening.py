"""Tells a file's format, and matches its columns with the options or with a model's schema."""

import re
from collections import Counter
from collections.abc import Sequence

from ps.train.data.cells import decode_any
from ps.train.data.delimited import DelimitedSource
from ps.train.data.files import File
from ps.train.data.header import CRITEO_COUNTS, CRITEO_HASHES, find_header, no_such_column
from ps.train.data.libsvm import LibsvmSource, is_libsvm
from ps.train.data.options import ReadOptions, column_name, natural_order
from ps.train.data.parquet import ParquetSource
from ps.train.data.schema import Schema
from ps.train.data.source import Source
from ps.train.data.text import Text

_UNREAD: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "this is a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook; save it as CSV",
    b"ARROW1": "this is an Arrow file; save it as Parquet",
    (b'{"', b'[{"'): "this is JSON; save it as CSV or Parquet",
    b"version https://git-lfs": "this is a Git LFS pointer; fetch the data with `git lfs pull`",
}


def open_source(file: File, options: ReadOptions, label: str, features: Sequence[str]) -> Source:
    """`features` are the columns to expect, if they are known."""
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
        source: Source = ParquetSource(file)
    else:
        source = _open_text(Text(file, options.encoding), options, label, features)
    _check_names(source, options)
    return source


def _open_text(text: Text, options: ReadOptions, label: str, features: Sequence[str]) -> Source:
    head = text.head()
    lines = [decode_any(line) for line in head]
    if lines and "\0" in lines[0]:
        raise text.file.error("this is not text, or it needs another --encoding", "line 1")
    unstated = options.format is None and options.delimiter is None and not options.columns
    if options.format in ("libsvm", "libfm") or (unstated and is_libsvm(lines)):
        return LibsvmSource(text, lines, label, features)
    header = find_header(text.file, lines, options, label, features)
    return DelimitedSource(text, head, header, options.quotes)


def _check_names(source: Source, options: ReadOptions) -> None:
    if unnamed := [str(place + 1) for place, name in enumerate(source.columns) if not name]:
        source.notes.add("unnamed", f"ignored column {', '.join(unnamed)}, which has no name")
    for name in re.findall(r"([^/=]+)=[^/]*/", source.file.name):
        if column_name(name) not in source.columns:
            source.notes.add(f"folder {name}", f"{name}= in the path is not read as a column")
    for name, count in Counter(source.columns).items():
        if name and count > 1 and name not in options.ignore:
            raise source.file.error(
                f"{count} columns are called {name!r} (letter case and spaces do not count); "
                "rename them. If there is no header, name the columns with --columns"
            )


def infer_schema(sources: list[Source], options: ReadOptions) -> Schema:
    source = sources[0]
    for option in ("numeric", "multi", "ignore"):
        for name in getattr(options, option):
            if not any(name in other.columns for other in sources):
                raise source.file.error(f"--{option}: {no_such_column(name, source.columns)}")
    weighted = isinstance(source, LibsvmSource)
    if weighted and (options.numeric or options.multi or options.ignore):
        raise source.file.error("--numeric, --multi and --ignore do not apply to libSVM files")
    used = set(source.columns) - {"", options.label, *options.ignore}
    numeric = set(options.numeric)
    if not numeric and set(source.columns) >= {*CRITEO_COUNTS, *CRITEO_HASHES}:
        numeric = used.intersection(CRITEO_COUNTS).difference(options.multi)
    if not used:
        raise source.file.error("no column is left to learn from besides the label")
    return Schema(
        label=options.label,
        categorical=natural_order(used - numeric),
        numeric=natural_order(numeric),
        ignored=natural_order(set(options.ignore)),
        multi=natural_order(set(options.multi)),
        multi_separator=options.multi_separator,
        weighted=weighted,
    )


def check_columns(source: Source, schema: Schema, label: str, origin: str | None) -> None:
    """`origin` is the file that the schema was inferred from, or None if it is a model's."""
    if schema.weighted != isinstance(source, LibsvmSource):
        raise source.file.error("libSVM files and files with columns cannot be used together")
    for name in schema.features:
        if name not in source.columns:
            owner = f"{origin} has" if origin else "the model was trained with"
            raise source.file.error(f"{no_such_column(name, source.columns)}, but {owner} it")
    known = {"", label, *schema.features, *schema.ignored}
    if extra := ", ".join(repr(name) for name in source.columns if name not in known):
        if origin:
            raise source.file.error(f"{origin} has no column {extra}; add it there or --ignore it")
        source.notes.add("extra", f"ignored {extra}, which the model was not trained with")
