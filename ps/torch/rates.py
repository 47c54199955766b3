"""Works out which learning rates a step has to send, because the script has changed them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ps.optim import Optimizer as ServerOptimizer
from ps.protocol.catalog import Entry


class ScriptRates:
    """The servers' rate applies to a group until a scheduler or the script sets its "lr"."""

    def __init__(self, rules: Sequence[ServerOptimizer], group_of: Mapping[str, int]) -> None:
        """There is one rule for each parameter group, and `group_of` has each name's place."""
        self._rules, self._group_of = rules, group_of
        self._scheduled: set[int] = set()  # The groups whose rate the script has taken over.
        self._overridden: dict[str, float] = {}  # The servers' rates that it has warned of.

    def for_push(
        self, names: Iterable[str], groups: Sequence[Any], entries: Mapping[str, Entry]
    ) -> dict[str, float] | None:
        """Returns, by name, the rates in `groups` that are to replace those in the catalog."""
        for index, (group, rule) in enumerate(zip(groups, self._rules, strict=True)):
            if "initial_lr" in group or float(group["lr"]) != rule.lr:  # A scheduler adds that key.
                self._scheduled.add(index)
        rates = {}
        for name in names if self._scheduled else ():
            if (index := self._group_of[name]) not in self._scheduled:
                continue
            rate, declared = float(groups[index]["lr"]), self._rules[index].lr
            current = entries[name].spec.optimizer if name in entries else None
            served = current.lr if current else declared
            if not rate == declared == served:
                rates[name] = rate
            if served not in (declared, rate, self._overridden.get(name)):
                self._overridden[name] = served
                warnings.warn(
                    f"the rate of {name!r} was altered to {served} on the servers, but this"
                    f" script sets param_groups[{index}]['lr'], which replaces it: change the"
                    " rate there",
                    RuntimeWarning,
                    stacklevel=6,
                )
        return rates or None
