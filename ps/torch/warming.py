"""Keeps a step of the warm-up from using dense layers that were pulled before its turn."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from ps.torch.binding import as_tensor

if TYPE_CHECKING:
    from ps.client.client import Client


class TurnTaker:
    """Waits for a turn at a step's first lookup, if the last step's reply brought none that lasts.

    That is so in the first step, and after a pause. All workers would otherwise begin from the
    same layers, when staleness does the most harm.
    """

    def __init__(self, client: "Client", dense: Mapping[str, nn.Parameter]) -> None:
        assert client._session.warmup
        self._client, self._warmup, self._dense = client, client._session.warmup, dense
        self._pulled_in = -1  # The layers were pulled in this turn.
        self._thread: int | None = threading.get_ident()  # It has yet to begin its next step.

    def after_step(self) -> None:
        self._pulled_in, self._thread = self._warmup.turns, threading.get_ident()

    def before_lookup(self) -> None:
        warmup = self._warmup
        if warmup.active and self._thread == threading.get_ident() and torch.is_grad_enabled():
            if warmup.needs_turn or warmup.turns != self._pulled_in:
                values = self._client.pull_many(dict.fromkeys(self._dense))
                # Autograd must not see this, in case a layer has run before the lookup.
                for name, parameter in self._dense.items():
                    parameter.data.copy_(as_tensor(values[name]))
            self._thread = None
