"""Saves and loads a whole model as one checkpoint: what the shards hold, and what they do not."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from ps.client.checkpoints import CheckpointClient, Path
from ps.client.client import Client
from ps.errors import ConflictError, InvalidError, NotFoundError
from ps.torch.binding import attach, find_sources, load_dense, pull_served, specs_of
from ps.torch.compiling import eager
from ps.torch.local import LocalState, entries_of, is_lazy, load_entries, sharded_like
from ps.torch.memory import host_floats
from ps.torch.optimizer import Optimizer, live_optimizers
from ps.torch.replicas import has_other_ranks, is_sharded
from ps.torch.structure import dense_of, tables_of
from ps.torch.table import TableModule


class Stateful(Protocol):
    """An optimizer, a scheduler, a GradScaler, or anything else with a state of that kind."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@eager
def save(
    client: Client,
    model: nn.Module,
    path: Path,
    *,
    optimizers: Iterable[Stateful] = (),
    schedulers: Iterable[Stateful] = (),
    extra: Any = None,
    base: Path | None = None,
) -> dict[str, Any] | None:
    """Writes one checkpoint of the whole model, and returns what `client.save` does.

    It has the model's tables and dense parameters with their state on the shards, its local layers
    and buffers, the states of `optimizers` and `schedulers`, and `extra`, which `load` returns.
    With `base`, the rows are an increment on that checkpoint.

    Under DDP or FSDP only the first rank writes, and on the others it returns None without waiting.
    Under FSDP they all have to call it.
    """
    checkpoints, tables, specs = _checkpoints_of(client), tables_of(model), specs_of(client)
    for table in tables:
        if table._reader is None or table._reader.client is not client:
            raise InvalidError(
                f"table {table.name!r} is not bound to this client, so its rows are not the"
                " model's: make the ps.torch.Optimizer first"
            )
        table._reader.create_missing([table.name])
    entries, trained = entries_of(model), _trained_on(client)
    held = {name for name in dense_of(model) if name in specs and not specs[name].is_table}
    held |= {trained[id(value)][0] for value in entries.values() if id(value) in trained}
    if not tables and not held:
        raise InvalidError("nothing of this model is on the shards: use torch.save")
    served = {
        key: trained[id(value)][0]
        for key, value in entries.items()
        if id(value) in trained and value._version == trained[id(value)][1]
    }
    local = {key: value for key, value in entries.items() if key not in served}
    states = [(_kind(each), each.state_dict()) for each in _statefuls(optimizers, schedulers)]
    widths = {table.name: table.dim for table in tables}
    shapes = {key: tuple(entries[key].shape) for key in served}
    attachment = LocalState(widths, local, served, shapes, states, extra).to_bytes()
    if _is_later_rank(model, tables):
        return None
    return checkpoints.save(path, base, sorted({*held, *widths}), attachment)


@eager
def load(
    client: Client,
    model: nn.Module,
    path: Path,
    *,
    optimizers: Iterable[Stateful] = (),
    schedulers: Iterable[Stateful] = (),
    restore: bool = True,
) -> Any:
    """Rolls the cluster and the model back to a checkpoint of `save`, and returns its `extra`.

    Give it the same `optimizers` and `schedulers` in the same order, or none. A
    `ps.torch.Optimizer` that is not given keeps its own rules. The model's gradients are cleared.
    If the checkpoint is refused, nothing has changed.

    Every worker has to load, before any of them trains on. All but one may pass `restore=False`,
    which leaves the shards alone, once that one has returned.
    """
    checkpoints, tables = _checkpoints_of(client), tables_of(model)
    statefuls = _statefuls(optimizers, schedulers)
    attachment = checkpoints.attachment(path)
    if not attachment.data:
        raise NotFoundError(
            f"{path} has only what the shards hold, because ps.torch.save did not write it: call"
            " client.restore(path), and then ps.torch.bind(client, model)"
        )
    saved = LocalState.from_bytes(attachment.data, path)
    _check(saved, model, statefuls)
    own = {k: v for k, v in entries_of(model).items() if k in saved.model and not is_lazy(v)}
    before = [copy.deepcopy(each.state_dict()) for each in statefuls]
    values = {k: v.detach().clone() if torch.is_tensor(v) else v for k, v in own.items()}
    try:
        _load_local(model, saved.model, statefuls, [state for _, state in saved.optimizers])
        restored = checkpoints.restore(path, checkpoint=attachment.checkpoint) if restore else []
        found = find_sources(client, model, saved=saved)
    except BaseException:
        _load_local(model, values, statefuls, before)
        raise
    reader = attach(client, tables, found.served.values())
    load_dense(reader, found.served, pull_served(client, found, "weights"))
    model.zero_grad()
    for table in tables:
        table._note_layers()
    local = {id(v): key for key, v in entries_of(model).items() if key in saved.model}
    for optimizer in _optimizers_of(client, model):
        optimizer._expects_restore = True
        if restore and not any(each is optimizer for each in statefuls):
            optimizer._keep_rules()
        # These layers were local when they were saved, and are trained on the shards now.
        moved = {name: p for name, p in optimizer._dense.items() if id(p) in local}
        floats = {name: host_floats(saved.model[local[id(p)]]) for name, p in moved.items()}
        for name, value in floats.items() if restore else ():
            client.assign(name, None, value, reset_state=name not in restored)
        load_dense(optimizer._reader, moved, floats)
    return saved.extra


def _optimizers_of(client: Client, model: nn.Module) -> list[Optimizer]:
    """Returns the optimizers that train the model, without those that a later one has replaced."""
    untaken, found = set(model.parameters()), []
    for optimizer in reversed(live_optimizers()):
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if optimizer._client is client and own <= untaken:
            found.append(optimizer)
            untaken -= own
    return found


def _check(saved: LocalState, model: nn.Module, statefuls: Sequence[Stateful]) -> None:
    saved.check(model, whole=True)
    saved.check_shapes(model)
    kinds, given = [kind for kind, _ in saved.optimizers], [_kind(each) for each in statefuls]
    if given and given != kinds:
        raise ConflictError(
            f"the checkpoint has the states of {kinds}, and load was given {given}: give it the"
            " same optimizers and schedulers as save, in the same order"
        )


def _load_local(
    model: nn.Module, values: dict[str, Any], statefuls: Sequence[Stateful], states: Sequence[Any]
) -> None:
    load_entries(model, values)
    for stateful, state in zip(statefuls, states, strict=False):
        try:
            stateful.load_state_dict(state)
        except (KeyError, RuntimeError, ValueError) as error:
            raise ConflictError(
                f"the saved state does not fit {_kind(stateful)}: {error}"
            ) from None
        if isinstance(stateful, torch.optim.Optimizer):
            for parameter, own in stateful.state.items():
                own.update({key: sharded_like(parameter, value) for key, value in own.items()})


def _checkpoints_of(client: object) -> CheckpointClient:
    if not isinstance(client, Client):
        raise InvalidError(
            f"give a client from ps.connect, not {type(client).__name__}; with no cluster, use"
            " ps.torch.bind(ps.load(path), model)"
        )
    return client._checkpoints


def _statefuls(*groups: Any) -> list[Stateful]:
    """Returns the optimizers and schedulers in one list. Each argument may also be a single one."""
    found = [one for group in groups for one in (group if isinstance(group, Iterable) else [group])]
    for one in found:
        if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
            raise InvalidError(f"a {_kind(one)} is no optimizer or scheduler: it has no state_dict")
    return found


def _kind(stateful: object) -> str:
    return type(stateful).__name__


def _trained_on(client: Client) -> dict[int, tuple[str, int]]:
    """Returns, by the `id` of each parameter that the shards train, its name and pulled version."""
    return {
        id(parameter): (name, optimizer._reader.versions[name])
        for optimizer in live_optimizers()
        if optimizer._client is client
        for name, parameter in optimizer._dense.items()
    }


def _is_later_rank(model: nn.Module, tables: Sequence[TableModule]) -> bool:
    """Says whether the model is a replica whose first rank has the buffers that count."""
    if not has_other_ranks():
        return False
    wrappers = (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
    groups: list[Any] = [wrapper.process_group for wrapper in wrappers]
    groups += [table._gradient.group.replicas.group() for table in tables if table._gradient]
    if any(map(is_sharded, model.parameters())):
        groups.append(torch.distributed.group.WORLD)
    return any(group is not None and torch.distributed.get_rank(group) for group in groups)
