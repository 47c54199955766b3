"""A training process. It runs the calls that `ps.train.worker_pool` sends it, one at a time."""

import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import ps
import ps.torch
from ps.client.client import Client
from ps.errors import Error
from ps.torch.structure import tables_of
from ps.train.data import Batch
from ps.train.host import naming_host, prepare_host
from ps.train.inputs import Inputs
from ps.train.metrics import SCORING_ROWS, Scored
from ps.train.model_config import EMBEDDING
from ps.train.models import Model
from ps.train.options import REPORT_STEPS, WorkerConfig
from ps.train.outline import encode_buffers, load_buffers

_REPORT_SECONDS = 0.25


def preload_first(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Reads the first batch now, and returns an iterator over all of them.

    The inner `iter` lets that batch go once it is used. A list in `chain` would keep it for good,
    and with it the whole shuffle window that it is a view of.
    """
    return chain(iter([*islice(batches, 1)]), batches)


def summed_loss(odds: Tensor, inputs: Inputs, mean_weight: float) -> Tensor:
    """Returns the sum of the rows' log losses, each of which is a mean over the labels.

    The weights are divided by their mean over all rows. So their unit does not matter, and a row
    counts the same whichever rows share its batch.
    """
    assert inputs.labels is not None
    weights = inputs.row_weights
    if weights is not None:
        weights = (weights / mean_weight).view(-1, *[1] * (odds.ndim - 1))
    loss = binary_cross_entropy_with_logits(odds.float(), inputs.labels, weights, reduction="sum")
    return loss if odds.ndim == 1 else loss / odds.shape[1]


class Worker:
    """One worker's model, client and position in the data. The parent calls its public methods."""

    def __init__(
        self, rank: int, config: WorkerConfig, report: Callable[[int, float], None]
    ) -> None:
        """Changes nothing on the cluster, since another worker's host may turn out to be unfit."""
        self._rank, self._config, self._report = rank, config, report
        self._parallelism, self._data = config.parallelism, config.datasets["train"]
        with naming_host(rank):
            self._device = prepare_host(config)
            self._model = self._new_model(self._parallelism.pool)
        self._batches: Iterator[Inputs] = iter(())
        self._mean_weight = self._data.mean_weight()
        self._epoch = 0
        self._left = 0  # This many rows of the epoch are left, over all workers.
        self._scorer: Client | None = None

    def connect(self, on_conflict: str, buffers: bytes) -> None:
        """`on_conflict` is that of `ps.torch.Optimizer`, and a user's module gets `buffers`."""
        config, parallelism, module = self._config, self._parallelism, self._model.module
        self._client = self._connect(
            mode=parallelism.mode,
            rank=self._rank,
            workers=parallelism.workers,
            max_staleness=parallelism.max_staleness,
        )
        load_buffers(module, buffers)
        rule_for = config.model_config.make_optimizer
        # A user's table of any name learns as a built-in model's embedding does.
        overrides = {
            table: rule_for(EMBEDDING if config.model_config.is_custom else table.name)
            for table in tables_of(module)
        }
        self._optimizer = ps.torch.Optimizer(
            self._client, module, rule_for(None), overrides, on_conflict=on_conflict
        )

    def seek(self, epoch: int, row: int) -> None:
        """Goes to that row in the epoch's order."""
        batches = self._data.batches(
            self._parallelism.worker_batch_size,
            rank=self._rank,
            workers=self._parallelism.workers,
            seed=self._config.model_config.seed * 1_000_003 + epoch,
            skip=row // self._parallelism.step_rows,
            # Otherwise an epoch would end with a whole update from each worker's few last rows.
            whole_batches=self._parallelism.mode != "sync",
        )
        # The first batch can take long, and no round's deadline should run meanwhile.
        self._batches = map(self._model.inputs, preload_first(batches))
        self._epoch, self._left = epoch, self._data.count() - row

    def line_up(self, batches: int, alone: int) -> None:
        """Prepares the turns for all workers' next batches, the last `alone` of which go singly.

        The first worker gets the first turn. A young model then sees the batches in the order of a
        run with one worker, and so comes out much the same.
        """
        session = self._client._session
        assert session.warmup
        own = range(self._rank, batches, self._parallelism.workers)
        session.warmup.expect(len(own), sum(batch >= batches - alone for batch in own))
        if not self._rank:
            session.warmup.await_turn(session.deadline())

    def train(self, steps: int) -> None:
        """Takes that many steps, and reports its progress along the way.

        Nothing is prefetched beyond the last step, so a run that is resumed there takes the same
        steps as one that went on.
        """
        # This refreshes the dense layers, since other workers may have pushed meanwhile.
        ps.torch.bind(self._client, self._model.module)
        # Dropout and the like must draw the same numbers in a resumed run.
        place = self._config.model_config.seed, self._rank, self._epoch, max(self._left, 0)
        torch.manual_seed(np.random.SeedSequence(place).generate_state(1)[0])
        upcoming = next(self._batches, None)
        rows, loss, reported = 0, 0.0, time.monotonic()
        for step in range(1, steps + 1):
            inputs, upcoming = upcoming, next(self._batches, None) if step < steps else None
            if inputs is None:
                self._optimizer.zero_grad()
                # This worker has no rows left, but the others' last round needs it.
                self._optimizer.step()
            else:
                rows, loss = rows + len(inputs), loss + self._step(inputs, upcoming)
            self._left -= self._parallelism.step_rows
            due = step == steps or step % REPORT_STEPS == 0
            if due or time.monotonic() > reported + _REPORT_SECONDS:
                self._report(rows, loss)
                rows, loss, reported = 0, 0.0, time.monotonic()

    def _step(self, inputs: Inputs, upcoming: Inputs | None) -> float:
        """Trains on one batch, and returns the sum of its rows' losses."""
        if upcoming is not None:
            # Rows that were fetched in this turn would be stale by the next.
            takes_turns = (warmup := self._client._session.warmup) is not None and warmup.active
            self._model.prefetch(upcoming, with_step=takes_turns or not self._parallelism.prefetch)
        self._optimizer.zero_grad()
        loss = summed_loss(self._model(inputs), inputs, self._mean_weight)
        if not math.isfinite(total := loss.item()):
            raise Error("training diverged: the loss is no longer finite. Use a lower --lr")
        divisor: float = len(inputs)
        if self._parallelism.mode == "sync":  # Every row weighs the same, even in a short round.
            divisor = min(self._left, self._parallelism.step_rows) / self._parallelism.workers
        torch.autograd.backward(loss, torch.tensor(1 / divisor))
        self._optimizer.step()
        return total

    def buffers(self) -> bytes:
        """Returns those of the first worker, which count for all, as under DDP."""
        return b"" if self._rank else encode_buffers(self._model.module)

    def save(self, path: str) -> None:
        if not self._rank:
            ps.torch.save(self._client, self._model.module, path)

    def score(self, name: str, checkpoint: str | None, buffers: bytes) -> list[Scored]:
        """Scores this worker's share of a dataset, with a saved model or the live one."""
        # The training client would wait for its turn in a warm-up.
        self._scorer = self._scorer or self._connect(mode="async", rank=0, workers=1)
        model = self._new_model()
        load_buffers(model.module, buffers)
        ps.torch.bind(ps.load(checkpoint) if checkpoint else self._scorer, model.module).eval()
        batches = self._config.datasets[name].batches(
            SCORING_ROWS, rank=self._rank, workers=self._parallelism.workers
        )
        return [Scored.of(batch, model.score(batch)) for batch in batches]

    def finish(self) -> int:
        """Closes the client, and returns the peak of resident memory in bytes.

        That is read from /proc, because `getrusage` would include the parent's.
        """
        for client in filter(None, (self._client, self._scorer)):
            client.close()
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    def _new_model(self, pool: str = "worker") -> Model:
        return Model(self._config.model_config, self._data.schema, pool, self._device)

    def _connect(self, **options: Any) -> Client:
        config = self._config
        return ps.connect(config.address, token=config.token, namespace=config.namespace, **options)


def main() -> None:
    """Serves the parent. The arguments are the rank and the descriptor of the connection."""
    rank, connection = int(sys.argv[1]), Connection(int(sys.argv[2]))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The first weights are random and ours, so a user loses nothing when Ftrl rebuilds them.
    warnings.simplefilter("ignore", ps.WarmStartWarning)
    warnings.filterwarnings("ignore", "layer .* has no running statistics")  # Training begins so.
    torch.optim.SGD([torch.empty(0)])  # This loads the rest of PyTorch while the cluster starts.
    try:
        _serve(rank, connection)
    except (EOFError, ConnectionError):
        os._exit(1)


def _serve(rank: int, connection: Connection) -> None:
    """Receives a `WorkerConfig`, and then pairs of a method's name and its arguments.

    Each is answered by any number of ("report", sums), and then ("done", result) or ("error",
    error).
    """
    try:
        worker = Worker(rank, connection.recv(), lambda *sums: connection.send(("report", sums)))
        connection.send(("done", None))
        while True:
            method, arguments = connection.recv()
            connection.send(("done", getattr(worker, method)(*arguments)))
    except Error as error:
        connection.send(("error", error))


def _end_with_parent() -> None:
    """Exits when standard input closes. The parent never writes to it, so it has then died."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
