"""The `shardwell status` command."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ps.cli import common
from ps.errors import UnavailableError
from ps.protocol.namespaces import DEFAULT

if TYPE_CHECKING:
    from ps import Client

Data = dict[str, Any]
# A column has a heading, the key of its value, and a function that formats the value.
Column = tuple[str, str, Callable[[Any], str]]

_NUMBER = "{:,.0f}".format
_WIDEST = 10_000
_AT_LEAST, _COUNTED = ">=", ("step", "rows", "bytes")


def _milliseconds(latency: Data) -> str:
    return f"{latency['p50'] * 1e3:.2f}/{latency['p99'] * 1e3:.2f}" if latency["count"] else "-"


def _steps(staleness: Data) -> str:
    return f"{staleness['p50']:.0f}/{staleness['p99']:.0f}" if staleness["count"] else "-"


_SHARDS: list[Column] = [
    ("shard", "index", str),
    ("state", "state", str),
    ("node", "node", str),
    ("device", "device", str),
    ("pid", "pid", str),
    ("rows", "rows", _NUMBER),
    ("size", "bytes", decimal),
    ("log", "log_bytes", decimal),
    ("restarts", "restarts", _NUMBER),
]
_REPLICATED: list[Column] = [("copies", "copies", _NUMBER), ("failovers", "failovers", _NUMBER)]
_COPIES: list[Column] = [
    ("shard", "index", str),
    ("copy", "copy", str),
    ("role", "role", str),
    ("state", "state", str),
    ("node", "node", str),
    ("pid", "pid", str),
    ("lag", "lag", _NUMBER),
]
_HOSTS: list[Column] = [
    ("host", "address", str),
    ("name", "name", str),
    ("state", "state", str),
    ("copies", "copies", _NUMBER),
    ("primaries", "primaries", _NUMBER),
]
_TRAFFIC: list[Column] = [
    ("shard", "index", str),
    ("pulls/s", "pulls_per_second", _NUMBER),
    ("p50/p99 ms", "pull_seconds", _milliseconds),
    ("pushes/s", "pushes_per_second", _NUMBER),
    ("p50/p99 ms", "push_seconds", _milliseconds),
    ("staleness p50/p99", "staleness", _steps),
    ("refused", "refused_pushes", _NUMBER),
    ("lost", "lost_pushes", _NUMBER),
    ("rollbacks", "rollbacks", _NUMBER),
    ("evicted", "evicted_rows", _NUMBER),
]
_PARAMETERS: list[Column] = [
    ("name", "name", str),
    ("kind", "kind", str),
    ("shape", "shape", lambda shape: " x ".join(map(str, shape)) or "scalar"),
    ("optimizer", "optimizer", str),
    ("step", "step", _NUMBER),
    ("rows", "rows", _NUMBER),
    ("size", "bytes", decimal),
]


def status(
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 2.0,
    as_json: common.Json = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with 1 if a shard is down or short of copies, or a server has an error.",
        ),
    ] = False,
) -> None:
    """Show a cluster's shards, traffic and parameters, or those of a model server."""
    console = Console()
    if not console.is_terminal:
        console.width = _WIDEST  # A pipe gets whole lines, with no wrapping.
    with common.connect(address, state_dir, namespace, timeout=common.QUERY_TIMEOUT) as client:
        updates: Iterable[Data] = _updates(client, interval) if watch else [client.status()]
        if check:
            updates = _checked(updates)
        with contextlib.suppress(KeyboardInterrupt):
            if as_json:
                for data in updates:
                    common.print_json(data)
            elif watch and console.is_terminal:
                with Live(console=console, auto_refresh=False) as live:
                    for data in updates:
                        live.update(render(data), refresh=True)
            else:
                for data in updates:
                    console.print(render(data))


def render(data: Data) -> RenderableType:
    """Lays out a status, or the error that `--watch` got in place of one."""
    if "shards" not in data:
        return _text(data["error"], "red")
    if data.get("role"):
        return _render_server(data)
    shards = data["shards"]
    namespaces = data.get("namespaces") or {DEFAULT: data}  # An older coordinator has only that.
    several = len(namespaces) > 1
    parts: list[RenderableType] = [*map(_text, _summary(data, several))]
    parts += ["", _table(_SHARDS + _REPLICATED * _is_replicated(data), shards)]
    parts += [*_copies_and_hosts(data), "", _table(_TRAFFIC, shards)]
    parts += [_text(line, "yellow") for line in _replication_warnings(data)]
    parts += [_text(f"shard {s['index']}: {s['error']}", "red") for s in shards if s.get("error")]
    # An older coordinator does not say which numbers are partial.
    unknown = {"partial": bool(_not_serving(data))}
    parameters = []
    for namespace, own in namespaces.items():
        place = f" of namespace {namespace}" if several else ""
        rows = [
            unknown | each | {"name": name, "label": f"in {name!r}{place}"}
            for name, each in own["parameters"].items()
        ]
        if several:
            lines = [_last_checkpoint(own), *_group(own)] if rows or own["group"] else ["empty"]
            parts += ["", _text(f"namespace {namespace}", "bold"), *map(_text, lines)]
        if rows:
            parts += [*[""] * (not several), _table(_PARAMETERS, rows)]
        parameters += rows
    if any(each["partial"] for each in parameters):
        parts.append(_text(f"{_AT_LEAST} counts only the shards that answered", "yellow"))
    parts += [_text(line, "yellow") for line in _nonfinite(parameters, shards)]
    return Group(*parts)


def _is_replicated(data: Data) -> bool:
    return bool(data.get("replicas", 1) > 1)  # An older coordinator has none of these keys.


def _copies_and_hosts(data: Data) -> Iterator[RenderableType]:
    """Yields the tables of copies and of hosts, each only if it says more than that of shards."""
    copies = [
        copy | {"index": shard["index"]}
        for shard in data["shards"]
        for copy in shard.get("replicas", ())
    ]
    if _is_replicated(data) or len(copies) > len(data["shards"]):
        yield from ("", _table(_COPIES, copies))
    hosts = [
        host | {"state": "drained" if host["drained"] else "up" if host["answers"] else "silent"}
        for host in sorted(data.get("hosts", ()), key=lambda host: host["address"])
    ]
    if len(hosts) > 1:
        yield from ("", _table(_HOSTS, hosts))


def _short_of_copies(data: Data) -> Iterator[str]:
    for shard in data["shards"]:
        if _is_replicated(data) and shard["short"] and shard["state"] == "serving":
            refuses = ", and refuses writes" * (shard["copies"] < data["min_replicas"])
            count = f"{shard['copies']} of {data['replicas']}"
            yield f"shard {shard['index']} has {count} copies{refuses}"


def _replication_warnings(data: Data) -> Iterator[str]:
    yield from (f"warning: {line}" for line in _short_of_copies(data))
    for shard in data["shards"]:
        for copy in shard.get("replicas", ()):
            if copy["role"] == "backup" and copy.get("error"):
                yield f"copy {copy['copy']} of shard {shard['index']}: {copy['error']}"
    if sharing := [str(shard["index"]) for shard in data["shards"] if shard.get("shares_host")]:
        which = f"shard{'s' * (len(sharing) > 1)} {', '.join(sharing)}"
        yield f"warning: copies of {which} share a host, and would be lost with it together"
    if (mirrors := data.get("mirrors")) and mirrors["current"] < mirrors["wanted"]:
        yield f"warning: {mirrors['current']} of {mirrors['wanted']} disks have the latest catalog"


def _render_server(data: Data) -> RenderableType:
    if "following" in data:
        lag = "still copying" if data["lag_seconds"] is None else f"lag {data['lag_seconds']:.1f} s"
        about = f"follows {data['following']}, {lag}"
    else:
        age = data["checkpoint"] and f"{data['checkpoint']}, saved {data['age_seconds']:,.0f} s ago"
        about = f"serves {age or 'nothing yet'}"
    traffic = (
        f"{data['pulls_per_second']:,.0f} pulls/s, p50/p99 ms {_milliseconds(data['pull_seconds'])}"
    )
    rows = [each | {"name": name} for name, each in data["parameters"].items()]
    columns = [column for column in _PARAMETERS if column[1] != "optimizer"]
    troubles = dict.fromkeys([data["error"], *data.get("refused", {}).values()])
    return Group(
        _text(f"{data['address']}: a model server in {data['dtype']} that {about}"),
        _text(traffic),
        *(_text(trouble, "red") for trouble in troubles if trouble),
        "",
        _table(columns, rows),
    )


def _nonfinite(parameters: list[Data], shards: list[Data]) -> Iterator[str]:
    def counts(rows: list[Data], label: Callable[[Data], str]) -> str:
        bad = [row for row in rows if row.get("nonfinite_rows")]
        return ", ".join(f"{row['nonfinite_rows']:,} {label(row)}" for row in bad)

    if by_name := counts(parameters, lambda each: each["label"]):
        by_shard = counts(shards, lambda shard: f"on shard {shard['index']}")
        yield f"warning: rows with NaN or infinite weights: {by_name} ({by_shard})"


def _not_serving(data: Data) -> list[str]:
    return [
        f"shard {s['index']} is {s['state']}" for s in data["shards"] if s["state"] != "serving"
    ]


def _troubles(data: Data) -> list[str]:
    return [*_not_serving(data), *_short_of_copies(data)]


def _checked(updates: Iterable[Data]) -> Iterator[Data]:
    """Passes updates on, and raises once one that shows trouble has been printed."""
    for data in updates:
        yield data
        if trouble := data.get("error") or ", ".join(_troubles(data)):
            raise UnavailableError(trouble)


def _updates(client: "Client", interval: float) -> Iterator[Data]:
    while True:
        try:
            yield client.status()
        except UnavailableError as error:
            yield {"error": str(error)}
        time.sleep(interval)


def _summary(data: Data, several: bool) -> Iterator[str]:
    """With `several` namespaces, each one's checkpoint and group are shown under its own name."""
    serving = sum(shard["state"] == "serving" for shard in data["shards"])
    scaling = ", scaling" if data["scaling"] else ""
    yield f"{data['address']}: {serving} of {len(data['shards'])} shards serving{scaling}"
    skew = "" if data["skew"] is None or _not_serving(data) else f", skew {data['skew']:.2f}"
    yield f"durability {data['durability']}{skew}, coordinator restarts {data['restarts']}"
    if _is_replicated(data):
        mirrors = data["mirrors"]
        yield (
            f"replicas {data['replicas']}, min_replicas {data['min_replicas']}, "
            f"catalog on {mirrors['current']} of {mirrors['wanted']} disks"
        )
    if not several:
        yield _last_checkpoint(data)
    if error := (data["checkpoint"] or {}).get("error"):
        yield f"saving failed: {error}"
    if not several:
        yield from _group(data)


def _last_checkpoint(namespace: Data) -> str:
    checkpoint = namespace["checkpoint"] or {}
    if not checkpoint.get("path"):
        return "no checkpoint yet"
    return f"last checkpoint {checkpoint['path']}, {checkpoint['age_seconds']:,.0f} s ago"


def _group(namespace: Data) -> Iterator[str]:
    if group := namespace["group"]:
        yield (
            f"{len(group['ranks'])} of {group['workers']} workers, {group['mode']}, "
            f"round {group['round']}, staleness {group['staleness']}"
        )


def _table(columns: list[Column], rows: Iterable[Data]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 1), collapse_padding=True)
    for heading, _, write in columns:
        table.add_column(heading, justify="left" if write is str else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_text(_cell(row, key, write)) for _, key, write in columns))
    return table


def _cell(row: Data, key: str, write: Callable[[Any], str]) -> str:
    if row.get(key) is None:
        return "-"
    return (_AT_LEAST if row.get("partial") and key in _COUNTED else "") + write(row[key])


def _text(value: str, style: str = "") -> Text:
    """Wraps a string as `Text`, so that rich never reads a user's name as markup."""
    return Text(common.printable(value), style)
