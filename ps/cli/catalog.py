"""The commands that change tables and parameters: `shardwell alter`, `drop` and `restore`."""

import json
import warnings
from typing import Annotated, Any

import typer

import ps
from ps.cli import common
from ps.cli.checkpoint import Location
from ps.cli.common import printable
from ps.errors import ConflictError, InvalidError
from ps.optim import Optimizer
from ps.optim.data import optimizer_from_json


def alter(
    name: Annotated[str, typer.Argument(help="The table or parameter.")],
    optimizer: Annotated[
        str | None,
        typer.Option(
            help="A name such as adagrad, rowwise-adagrad or adamw, with --lr and otherwise its"
            ' defaults; or JSON such as {"type": "Adam", "lr": 0.001, "beta2": 0.99}.'
        ),
    ] = None,
    lr: Annotated[
        float | None, typer.Option(help="The rate. Alone, it keeps the rest of the optimizer.")
    ] = None,
    freeze: Annotated[
        bool, typer.Option("--freeze", help="Refuse gradients, until --optimizer thaws it.")
    ] = False,
    min_count: Annotated[int | None, typer.Option(help="An id gets a row at its Nth push.")] = None,
    counters: Annotated[
        int | None, typer.Option(help="The bytes in which --min-count counts ids.")
    ] = None,
    max_age: Annotated[
        str | None, typer.Option(help="Evict rows not updated in N steps; or none.", metavar="N")
    ] = None,
    max_rows: Annotated[
        str | None, typer.Option(help="The most rows in the table; or none.", metavar="N")
    ] = None,
    evict: Annotated[
        str | None, typer.Option(help="Which rows --max-rows evicts: lru or lfu.")
    ] = None,
    reset_state: Annotated[
        bool,
        typer.Option("--reset-state", help="Keep the weights, and restart the optimizer's state."),
    ] = False,
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
    as_json: common.Json = False,
) -> None:
    """Change the optimizer, admission or eviction of a table or parameter."""
    given = {"min_count": min_count, "counters": counters, "evict": evict}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for key, text in (("max_age", max_age), ("max_rows", max_rows)):
        if text is not None:
            settings[key] = _cap(key, text)
    if freeze:
        if optimizer is not None or lr is not None:
            raise InvalidError("--freeze removes the optimizer, so it takes no --optimizer or --lr")
        settings["optimizer"] = None
    elif optimizer is not None:
        settings["optimizer"] = _optimizer(optimizer, lr)
    if not (settings or reset_state or lr is not None):
        raise InvalidError("say what to change, such as --lr, --optimizer, --freeze or --max-rows")
    with common.connect(address, state_dir, namespace, timeout=timeout) as client:
        client.state(name)  # This explains an unknown name, and holds the client to a known one.
        before = client.parameters()[name]
        if lr is not None and optimizer is None:
            if before["optimizer"] is None:
                raise InvalidError(f"{name!r} is frozen; to thaw it, give --optimizer with --lr")
            settings["optimizer"] = optimizer_from_json(before["optimizer"] | {"lr": lr})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ps.WarmStartWarning)
            try:
                client.alter(name, **settings, reset_state=reset_state)
            except ConflictError as error:
                raise _with_flag(error, "reset_state=True", "add --reset-state") from None
        after = client.parameters()[name]
    for warning in caught:
        common.notify(f"warning: {warning.message}")
    if as_json:
        common.print_json({"before": before, "after": after, "reset_state": reset_state})
        return
    changes = [*_changes(before, after), *["its optimizer's state starts afresh"] * reset_state]
    print(printable(f"{name}: {'; '.join(changes) or 'it had these settings already'}"))


def drop(
    names: Annotated[list[str], typer.Argument(help="The tables and parameters.")],
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
    as_json: common.Json = False,
) -> None:
    """Remove tables or parameters, all or none, and free their memory and their names."""
    names = list(dict.fromkeys(names))
    with common.connect(address, state_dir, namespace, timeout=timeout) as client:
        client.drop(*names)
    if as_json:
        common.print_json({"dropped": names})
    else:
        print(f"Dropped {printable(', '.join(names))}.")


def restore(
    path: Location,
    names: common.Names = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(
            help="Restore OLD as NEW; may be repeated. Without --names, the rest is restored too.",
            metavar="OLD=NEW",
        ),
    ] = None,
    address: common.Address = None,
    state_dir: common.StateDir = None,
    namespace: common.Namespace = None,
    timeout: common.Timeout = 60.0,
    as_json: common.Json = False,
) -> None:
    """Bring a checkpoint's tables and parameters back into a running cluster, all or none."""
    chosen, renaming = common.split_names(names), _renaming(rename or [])
    with common.connect(address, state_dir, namespace, timeout=timeout) as client:
        try:
            restored = client.restore(path, names=chosen, rename=renaming)
        except ConflictError as error:
            flags = "use --rename OLD=NEW, or `shardwell drop`"
            raise _with_flag(error, "rename=", flags) from None
        kept = [name for name in client.parameters() if name not in restored]
    if as_json:
        common.print_json({"restored": restored, "kept": kept})
        return
    print(printable(f"Restored {', '.join(restored) or 'nothing'} from {path}."))
    if kept:
        print(printable(f"Left as they were: {', '.join(kept)}."))


def _cap(key: str, text: str) -> int | None:
    try:
        return None if text.strip().lower() == "none" else int(text)
    except ValueError:
        flag = key.replace("_", "-")
        raise InvalidError(f"--{flag} takes a whole number or none, not {text!r:.60}") from None


def _optimizer(text: str, lr: float | None) -> Optimizer:
    """Returns the optimizer that `--optimizer` names or spells out. `--lr` wins over its own."""
    if "{" in text:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidError(
                f"--optimizer is not valid JSON ({error}); put it in single quotes, as in "
                """'{"type": "Adagrad", "lr": 0.05}'"""
            ) from None
    else:
        data = _named(text)
        if lr is None:
            raise InvalidError(f"--optimizer {text} needs --lr")
    if lr is not None and isinstance(data, dict):
        data["lr"] = lr
    return optimizer_from_json(data)


def _named(text: str) -> dict[str, Any]:
    """Takes a name as Python or `shardwell train` spells it."""
    kinds = {
        name.lower(): name
        for name, kind in vars(ps).items()
        if isinstance(kind, type) and Optimizer in kind.__mro__[1:]
    }
    word = text.lower().replace("-", "").replace("_", "")
    if (kind := kinds.get(word.removeprefix("rowwise"))) is None:
        raise InvalidError(f"--optimizer takes JSON or one of {', '.join(kinds)}, not {text!r:.60}")
    return {"type": kind} | ({"rowwise": True} if word.startswith("rowwise") else {})


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Describes how two declarations, or two optimizers of one type, differ."""
    changes = []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if key == "optimizer" and old and new and old["type"] == new["type"]:
            changes += _changes(old, new)
        elif old != new:
            changes.append(f"{key} {_brief(old)} -> {_brief(new)}")
    return changes


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "lr" in value:
        return f"{value['type']}(lr={value['lr']})"
    return "none" if value is None else str(value)


def _renaming(pairs: list[str]) -> dict[str, str]:
    renaming: dict[str, str] = {}
    for pair in pairs:
        old, _, new = pair.partition("=")
        if not (old and new) or "=" in new:
            raise InvalidError(f"--rename takes one OLD=NEW, and may be repeated; not {pair!r:.60}")
        if renaming.setdefault(old, new) != new:
            raise InvalidError(f"--rename gives {old!r} two new names")
    return renaming


def _with_flag(error: ConflictError, argument: str, advice: str) -> ConflictError:
    """Adds the command's way to a message that advises an argument in Python."""
    return (
        ConflictError(f"{error}. With this command, {advice}") if argument in str(error) else error
    )
