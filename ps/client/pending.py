"""A push on its way, and what is left of it once the map or the catalog has changed."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ps.client.push_request import PushPart
from ps.errors import InvalidError, LostPushWarning
from ps.protocol.caller import Outcome
from ps.protocol.catalog import Entry, replaced_name
from ps.protocol.v1.ps_pb2 import Push
from ps.protocol.view import View


@dataclass(slots=True)
class PendingPush:
    """A push whose arguments are checked, and how far it has got."""

    parts: Sequence[PushPart]
    lr: Mapping[str, float]
    entries: dict[str, Entry]  # The parts have been checked against these,
    version: int  # which are no older than this version of the map.
    action: Push.Action = Push.APPLY  # It is APPLY, ASSIGN or DELETE.
    reset_state: bool = False
    number: int = 0  # A client numbers its pushes, so that a shard can recognise a repeat.
    view: View | None = None  # The view under which `outcome` came about.
    outcome: Outcome = field(default_factory=Outcome)
    committed: bool = False  # It may have had an effect that `outcome` does not show.
    staged: Collection[int] = ()  # The shards of `view` on which a synchronous push was staged.

    @property
    def begun(self) -> bool:
        """Whether any shard may have applied it."""
        return bool(self.committed or self.outcome.answers or self.outcome.unsure)

    def adapt(self, view: View) -> None:
        """Checks the parts against a later catalog, and raises if they no longer fit it.

        A push that some shard has applied counts as having come before the edit, and cannot be
        refused. So it loses the parts that a drop or a restore would have wiped out anyway.
        """
        if self.committed:
            self.parts = [part for part in self.parts if self._outlives(part, view)]
        else:
            for part in self.parts:
                self._check(part, view.entries[part.name])
        self.entries = {part.name: view.entries[part.name] for part in self.parts}
        self.version = view.layout.version

    def _check(self, part: PushPart, entry: Entry) -> None:
        if entry.created != self.entries[part.name].created:
            raise replaced_name(part.name)
        if self.action == Push.APPLY:
            entry.spec.check_gradient(part.ids is not None and not part.dense)
            if part.dense and not entry.spec.may_split:
                raise InvalidError(f"{part.name!r} takes a dense gradient only whole")

    def _outlives(self, part: PushPart, view: View) -> bool:
        old, new = self.entries[part.name], view.entries.get(part.name)
        if new is None or new.serials != old.serials:
            return False
        try:
            self._check(part, new)
        except InvalidError as error:
            message = f"{part.name!r} was altered during a push, and lacks part of it: {error}"
            warnings.warn(message, LostPushWarning, stacklevel=2)
            return False
        return True


def remainder(parts: Sequence[PushPart], view: View, applied: set[int]) -> list[PushPart]:
    """Returns what is left of a push that those shards of an earlier map have applied."""
    layout, rest = view.layout, []
    for part in parts:
        entry = view.entries[part.name]
        holders = set(entry.holders(layout))
        if not holders & applied:
            rest.append(part)
        elif holders - applied:
            spec = entry.spec
            ids = np.arange(spec.rows) if part.ids is None else part.ids.reshape(-1)
            owners = (
                layout.owners_of(ids)
                if spec.is_table
                else layout.owners_of_rows(spec.rows, entry.home, ids)
            )
            left = ~np.isin(owners, list(applied))
            if part.bags is not None:
                bags = part.bags.keeping(left)
                rest.append(PushPart(part.name, bags.ids, part.values, True, bags=bags))
                continue
            values = part.values  # A deletion has none.
            if len(values):
                values = values.reshape(-1, spec.width)[left].reshape(-1)
            dense = part.dense or part.ids is None
            rest.append(PushPart(part.name, ids[left], values, True, dense))
    return rest
