"""The commands for a table's rows: `shardwell scan`, `contains`, `delete` and `erase`."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import ps
from ps.cli import common
from ps.cli.common import printable
from ps.cli.export import WeightsKind
from ps.cli.ids import IdFile, Ids, read_ids
from ps.errors import Error, InvalidError

if TYPE_CHECKING:
    from ps import Client, SavedModel
    from ps.protocol.scans import ScanBatch

TableName = Annotated[str, typer.Argument(help="The table's name.")]
FromCheckpoint = Annotated[
    str | None, typer.Option("--checkpoint", help="Read this checkpoint, and not a cluster.")
]


def scan(
    table: TableName,
    rows: Annotated[
        bool, typer.Option("--rows", help="Write CSV, with each id's weights.")
    ] = False,
    state: Annotated[
        bool, typer.Option("--state", help="Write CSV, with the weights and the optimizer's state.")
    ] = False,
    source: Annotated[
        WeightsKind, typer.Option(help="The weights, or one of their moving averages.")
    ] = WeightsKind.weights,
    checkpoint: FromCheckpoint = None,
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
) -> None:
    """List the ids that have a row in a table, one on each line and in no order."""
    with _open(checkpoint, address, state_dir, namespace, timeout) as model:
        batches = model.scan(table, state=state, source=source.value)
        if rows or state or source is not WeightsKind.weights:
            _write(_csv(batches, source.value, model.parameters()[table]["shape"][0]))
        else:
            _write("".join(f"{id_}\n" for id_ in batch[0].tolist()) for batch in batches)


def contains(
    table: TableName,
    ids: Ids = None,
    file: IdFile = None,
    checkpoint: FromCheckpoint = None,
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
    as_json: common.Json = False,
) -> None:
    """Say for each id whether it has a row in a table."""
    wanted = read_ids(ids, file)
    with _open(checkpoint, address, state_dir, namespace, timeout) as model:
        found = model.contains(table, wanted)
    if as_json:
        common.print_json({"present": wanted[found].tolist(), "absent": wanted[~found].tolist()})
    else:
        _write(f"{id_} {'yes' if has else 'no'}\n" for id_, has in zip(wanted, found, strict=True))


def delete(
    table: TableName,
    ids: Ids = None,
    file: IdFile = None,
    then_erase: Annotated[
        bool, typer.Option("--erase", help="Then do what `shardwell erase` does.")
    ] = False,
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
    as_json: common.Json = False,
) -> None:
    """Remove rows of a table, with their optimizer state. One bad id stops it before it begins."""
    doomed = np.unique(read_ids(ids, file))
    with common.connect(address, state_dir, namespace, timeout=timeout) as client:
        had_rows = int(client.contains(table, doomed).sum())
        client.delete(table, doomed)
        try:
            erased = client.erase() if then_erase else None
        except Error as error:
            raise type(error)(
                f"{had_rows:,} rows are deleted but not erased, so run `shardwell erase`: {error}"
            ) from None
    if as_json:
        common.print_json({"ids": len(doomed), "deleted": had_rows, "erased": erased})
        return
    print(f"Deleted from {printable(table)}: {had_rows:,} of {len(doomed):,} ids had rows.")
    if erased is None:
        print("The state folder's files may hold them until `shardwell erase`.")
    else:
        _report_erased(erased)


def erase(
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
    as_json: common.Json = False,
) -> None:
    """Rewrite the state folder without what has been deleted or dropped, in any namespace."""
    with common.connect(address, state_dir, namespace, timeout=timeout) as client:
        erased = client.erase()
    if as_json:
        common.print_json(erased)
    else:
        _report_erased(erased)


def _report_erased(erased: dict[str, Any]) -> None:
    print("Erased what was deleted or dropped from the shards' files.")
    if erased["checkpoints"]:
        print("These earlier checkpoints in the state folder still hold what they saved:")
        for path in erased["checkpoints"]:
            print(f"  {printable(path)}")
    else:
        print("The state folder has no earlier checkpoint.")
    print("Checkpoints and exports elsewhere keep what they have.")


def _open(
    checkpoint: str | None,
    address: str | None,
    state_dir: Path | None,
    namespace: str | None,
    timeout: float,
) -> AbstractContextManager["Client | SavedModel"]:
    if checkpoint is None:
        return common.connect(address, state_dir, namespace, timeout=timeout)
    if (address, state_dir, namespace) != (None, None, None):
        raise InvalidError("--address, --state-dir and --namespace do not go with --checkpoint")
    return nullcontext(ps.load(checkpoint))


def _csv(batches: Iterable["ScanBatch"], source: str, dim: int) -> Iterator[str]:
    """Yields the header and the lines. Nine digits give back a float32 exactly."""
    template = None
    for ids, values, *state in batches:
        columns: dict[str, Any] = {source: values}
        columns.update(*state)
        table = np.column_stack(list(columns.values()))
        if template is None:
            template = "%d" + ",%.9g" * table.shape[1] + "\n"
            yield _header(columns)
        for id_, row in zip(ids.tolist(), table, strict=True):
            yield template % (id_, *row.tolist())
    if template is None:
        yield _header({source: np.empty((0, dim))})


def _header(columns: dict[str, Any]) -> str:
    titles = ["id"]
    for key, values in columns.items():
        titles += [key] if values.ndim == 1 else [f"{key}_{i}" for i in range(values.shape[1])]
    return ",".join(titles) + "\n"


def _write(pieces: Iterable[str]) -> None:
    """Writes to standard output, and ends quietly if its reader has gone, as `head` does."""
    try:
        sys.stdout.writelines(pieces)
        sys.stdout.flush()
    except OSError as error:
        # Python would fail again when it flushes the rest at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise Error(f"the output is incomplete: {error.strerror}") from None
