"""A training process. It runs the calls that `ps.train.worker_pool` sends it, one at a time."""

import math
import os
import sys
import threading
import time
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
    """Reads the first one now. A list would keep it for good, and with it its whole window."""
    return chain(iter([*islice(batches, 1)]), batches)


class Worker:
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
        self._left = 0  # rows of the epoch, over all workers

    def seek(self, epoch: int, row: int) -> None:
        """Goes to that place in the epoch's order."""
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
        """Nothing is fetched beyond the last step, so a run resumed there takes the same ones."""
        ps.torch.bind(self._client, self._model)  # other workers may have pushed since
        upcoming = next(self._batches, None)
        rows, loss, reported = 0, 0.0, time.monotonic()
        for step in range(1, steps + 1):
            inputs, upcoming = upcoming, next(self._batches, None) if step < steps else None
            if inputs is None:
                self._optimizer.zero_grad()
                self._optimizer.step()  # the others' last round of the epoch needs this worker
            else:
                rows, loss = rows + len(inputs), loss + self._step(inputs, upcoming)
            self._left -= self._parallelism.step_rows
            due = step == steps or step % REPORT_STEPS == 0
            if due or time.monotonic() > reported + _REPORT_SECONDS:
                self._report(rows, loss)
                rows, loss, reported = 0, 0.0, time.monotonic()

    def _step(self, inputs: Inputs, upcoming: Inputs | None) -> float:
        """Returns the sum of the rows' losses."""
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
        if (
            self._parallelism.mode == "sync"
        ):  # every row weighs the same, also in a short last round
            divisor = min(self._left, self._parallelism.step_rows) / self._parallelism.workers
        torch.autograd.backward(loss, torch.tensor(1 / divisor))
        self._optimizer.step()
        return total

    def score(self, name: str, checkpoint: str | None) -> list[Scored]:
        """This worker's share of a dataset, under the live model or a saved one."""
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
        """Returns the peak of resident memory. `getrusage` would include the parent's."""
        self._client.close()
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    rank, connection = int(sys.argv[1]), Connection(int(sys.argv[2]))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.optim.SGD([torch.empty(0)])  # loads the rest of PyTorch while the cluster starts
    try:
        _serve(rank, connection)
    except (EOFError, ConnectionError):
        os._exit(1)


def _serve(rank: int, connection: Connection) -> None:
    try:
        worker = Worker(rank, connection.recv(), lambda *sums: connection.send(("report", sums)))
        connection.send(("done", None))
        while True:
            method, arguments = connection.recv()
            connection.send(("done", getattr(worker, method)(*arguments)))
    except Error as error:
        connection.send(("error", error))


def _end_with_parent() -> None:
    """The parent never writes to this pipe, and its death closes it."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
