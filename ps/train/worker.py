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

import numpy as np
import torch

import ps
import ps.torch
from ps.errors import Error
from ps.train.data import Batch
from ps.train.metrics import SCORING_ROWS, Scored
from ps.train.models import Inputs, build
from ps.train.options import REPORT_STEPS, WorkerConfig

_REPORT_SECONDS = 0.25


def preload_first(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Reads the first batch now, and returns an iterator over all of them.

    The inner `iter` lets that batch go once it is used. A list in `chain` would keep it for good,
    and with it the whole shuffle window that it is a view of.
    """
    return chain(iter([*islice(batches, 1)]), batches)


class Worker:
    """One worker's model, client and position in the data. The parent calls its public methods."""

    def __init__(
        self, rank: int, config: WorkerConfig, report: Callable[[int, float], None]
    ) -> None:
        torch.set_num_threads(config.threads)
        self._rank, self._config, self._report = rank, config, report
        self._parallelism = parallelism = config.parallelism
        self._data = config.datasets["train"]
        self._client = ps.connect(
            config.address,
            token=config.token,
            namespace=config.namespace,
            mode=parallelism.mode,
            rank=rank,
            workers=parallelism.workers,
            max_staleness=parallelism.max_staleness,
        )
        model_config = config.model_config
        self._model = build(model_config, self._data.schema, parallelism.pool)
        overrides = {table: model_config.make_optimizer(table) for table in model_config.tables}
        self._optimizer = ps.torch.Optimizer(
            self._client, self._model, model_config.make_optimizer(), overrides
        )
        self._batches: Iterator[Inputs] = iter(())
        self._left = 0  # This many rows of the epoch are left, over all workers.

    def seek(self, epoch: int, row: int) -> None:
        """Goes to that row in the epoch's order."""
        batches = self._data.batches(
            self._parallelism.worker_batch_size,
            rank=self._rank,
            workers=self._parallelism.workers,
            seed=self._config.model_config.seed * 1_000_003 + epoch,
            skip=row // self._parallelism.step_rows,
        )
        # The first batch can take long, and no round's deadline should run meanwhile.
        self._batches = map(Inputs.of, preload_first(batches))
        self._left = self._data.count() - row

    def train(self, steps: int) -> None:
        """Takes that many steps, and reports its progress along the way.

        Nothing is prefetched beyond the last step, so a run that is resumed there takes the same
        steps as one that went on.
        """
        # This refreshes the dense layers, since other workers may have pushed meanwhile.
        ps.torch.bind(self._client, self._model)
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
        assert inputs.labels is not None
        if upcoming is not None:
            self._model.prefetch(upcoming, with_step=not self._parallelism.prefetch)
        self._optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            self._model(inputs), inputs.labels, reduction="sum"
        )
        if not math.isfinite(total := loss.item()):
            raise Error("training diverged: the loss is no longer finite. Use a lower --lr")
        divisor: float = len(inputs)
        if self._parallelism.mode == "sync":  # Every row weighs the same, even in a short round.
            divisor = min(self._left, self._parallelism.step_rows) / self._parallelism.workers
        torch.autograd.backward(loss, torch.tensor(1 / divisor))
        self._optimizer.step()
        return total

    def score(self, name: str, checkpoint: str | None) -> list[Scored]:
        """Scores this worker's share of a dataset, with the live model or a saved one."""
        source = self._client if checkpoint is None else ps.load(checkpoint)
        model = ps.torch.bind(source, build(self._config.model_config, self._data.schema)).eval()
        data, parts = self._config.datasets[name], []
        with torch.no_grad():
            for batch in data.batches(
                SCORING_ROWS, rank=self._rank, workers=self._parallelism.workers
            ):
                parts.append((np.asarray(batch.labels, bool), model(Inputs.of(batch)).numpy()))
        return parts

    def finish(self) -> int:
        """Closes the client, and returns the peak of resident memory in bytes.

        That is read from /proc, because `getrusage` would include the parent's.
        """
        self._client.close()
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    """Serves the parent. The arguments are the rank and the descriptor of the connection."""
    rank, connection = int(sys.argv[1]), Connection(int(sys.argv[2]))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The first weights are random and ours, so a user loses nothing when Ftrl rebuilds them.
    warnings.simplefilter("ignore", ps.WarmStartWarning)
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
