"""Drives the workers through the epochs.

They train in segments of up to 1,000 steps, and all of them pause between two segments. Validation
and checkpoints happen in those pauses, so a checkpoint holds exactly the rows before one position
in the data.
"""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ps.train.display import Display
from ps.train.metrics import Evaluation, measure
from ps.train.model_folder import RunState
from ps.train.options import REPORT_STEPS, TrainOptions
from ps.train.worker_pool import WorkerPool

if TYPE_CHECKING:
    from ps.client.client import Client
    from ps.train.charts import Charts

_SEGMENT_STEPS = 1000
_COOL_DOWN = 16  # So many batches are taken one at a time.
_SAVE_SECONDS = 300.0  # This is the time between checkpoints without --save-every.
_CURVE_POINTS = 200


@dataclass
class _LossWindow:
    """The rows trained on since some moment, and the sum of their losses."""

    rows: int = 0
    loss: float = 0.0
    since: float = 0.0  # This is that moment, on the clock of `Progress.seconds`.

    def means(self, now: float) -> tuple[float, float]:
        """Returns the mean loss, and the examples per second."""
        return self.loss / self.rows, self.rows / (now - self.since)


@dataclass
class TrainingLoop:
    """Runs the epochs, and decides when to validate, to save and to stop early."""

    options: TrainOptions
    state: RunState
    client: "Client"
    workers: WorkerPool
    display: Display
    folder: Path | None  # Checkpoints go here. It is None if the run saves none.
    charts: "Charts | None"
    validates: bool
    names: Collection[str]  # Those of the model's tables and, if it is a user's, its layers.

    def __post_init__(self) -> None:
        self._progress = self.state.progress
        self._total = self.options.epochs * self._progress.train_rows
        # This window becomes the next point of the training curve.
        self._point = _LossWindow(since=self._progress.seconds)
        self._epoch = _LossWindow()
        self._saved_at = self._call_start = time.monotonic()
        self._is_custom = self.state.model_config.is_custom
        self._validations: dict[int, Evaluation] = {}  # This run's, by the rows trained on.

    @property
    def stopped_early(self) -> bool:
        patience = self.options.patience
        return patience is not None and self._progress.validations_since_best >= patience

    @property
    def earlier_best(self) -> str | None:
        """The path of the best checkpoint, or None if the model to keep is the live one."""
        best = self._progress.best
        return None if best in (None, self._progress.next_checkpoint) else f"{self.folder}/{best}"

    def kept_validation(self) -> Evaluation | None:
        """Returns that of the model to serve, if it has had one."""
        progress = self._progress
        if (stored := progress.kept_validation) is None:
            return None
        # A model's folder has only the first two figures.
        return self._validations.get(progress.kept_rows, Evaluation(stored[2], stored[1]))

    def run(self) -> None:
        progress = self._progress
        if self.validates and progress.checkpoint is not None:
            self._revalidate()
        done = progress.epoch * progress.train_rows + progress.row
        with self.display.bar(done, self._total):
            while progress.epoch < self.options.epochs and not self.stopped_early:
                self._run_epoch()

    def evaluate(self, name: str, checkpoint: str | None = None) -> Evaluation:
        """Measures the live model, or a checkpoint, on the dataset "valid" or "test"."""
        buffers = self.workers.call("buffers")[0] if self._is_custom and not checkpoint else b""
        shares = self.workers.call("score", name, checkpoint, buffers)
        return measure([part for share in shares for part in share], self.state.schema.labels)

    def _run_epoch(self) -> None:
        progress, options = self._progress, self.options
        self._epoch = _LossWindow(since=progress.seconds)
        self._timed("seek", progress.epoch, progress.row)
        ended = False
        while not (ended or self.stopped_early):
            self._run_segment()
            if ended := progress.row == progress.train_rows:
                self.display.say(f"{self._label}: {self._figures(self._epoch, progress.seconds)}")
                progress.epoch, progress.row = progress.epoch + 1, 0
            best = self.validates and (ended or self._due(options.valid_every)) and self._validate()
            if self.stopped_early and self._point.rows:
                self._plot(progress.seconds)
            overdue = (
                options.save_every is None and time.monotonic() > self._saved_at + _SAVE_SECONDS
            )
            regular = ended or overdue or self.stopped_early or self._due(options.save_every)
            if best or (regular and options.out is not None):
                self._save(best)

    def _run_segment(self) -> None:
        """Trains up to the next step at which something may be due, or to the epoch's end."""
        progress, options = self._progress, self.options
        left = -(-(progress.train_rows - progress.row) // options.parallelism.step_rows)
        periods = filter(None, (_SEGMENT_STEPS, options.valid_every, options.save_every))
        steps = min(left, *(period - progress.steps % period for period in periods))
        progress.steps += steps
        if options.parallelism.mode == "warmup" and options.parallelism.workers > 1:
            self._train_in_turns(steps, cools_down=steps == left or self._due(options.valid_every))
        else:
            self._timed("train", steps)

    def _train_in_turns(self, steps: int, cools_down: bool) -> None:
        """A cool-down settles the model before it is measured. It waits for the slowest worker."""
        parallelism, progress = self.options.parallelism, self._progress
        rows = min(steps * parallelism.step_rows, progress.train_rows - progress.row)
        batches, workers = -(-rows // parallelism.batch_size), parallelism.workers
        first = max(batches - _COOL_DOWN, 0) // workers if cools_down else steps
        if first:
            self._timed("line_up", first * workers, 0)
            self._timed("train", first)
        if cools_down:
            self._timed("line_up", batches - first * workers, _COOL_DOWN)
            self._timed("train", steps - first)

    def _timed(self, method: str, *arguments: int) -> None:
        """Calls a method of every worker, and counts its duration as training time."""
        self._call_start = time.monotonic()
        self.workers.call(method, *arguments, report=self._count)
        self._progress.seconds += time.monotonic() - self._call_start

    def _count(self, rows: int, loss: float) -> None:
        """Takes in one worker's report of the rows that it trained on and their summed loss."""
        if not rows:
            return
        progress = self._progress
        progress.row += rows
        progress.rows += rows
        for sums in (self._point, self._epoch):
            sums.rows += rows
            sums.loss += loss
        now = progress.seconds + time.monotonic() - self._call_start
        done = progress.epoch * progress.train_rows + progress.row
        self.display.advance(done, self._label, self._figures(self._epoch, now))
        # Workers report at about the same moments, so a point of the curve must span a report from
        # each of them.
        least = max(self._total // _CURVE_POINTS, REPORT_STEPS * self.options.parallelism.step_rows)
        if self._point.rows >= least or not (progress.curve or progress.row < progress.train_rows):
            self._plot(now)

    def _plot(self, now: float) -> None:
        rows, (mean, speed) = self._progress.rows, self._point.means(now)
        self._progress.curve.append((rows, round(mean, 6), round(speed, 1)))
        self._point = _LossWindow(since=now)
        if self.charts is not None:
            self.charts.log(rows, "train", logloss=mean, examples_per_second=speed)

    def _revalidate(self) -> None:
        """Forgets the validations of earlier runs unless this run can be compared with them.

        They may have been on other files, and without --patience their best model is gone.
        """
        progress, stopping = self._progress, self.options.patience is not None
        # Otherwise no validation has been due yet.
        begun = progress.validations or not progress.row
        if not (progress.epoch >= self.options.epochs or (stopping and begun)):
            return
        assert self.folder is not None
        rows, earlier = progress.kept_rows, progress.kept_validation
        self._validations[rows] = evaluation = self.evaluate("valid", self.earlier_best)
        same = earlier is not None and math.isclose(earlier[1], evaluation.logloss, rel_tol=1e-6)
        if same and (progress.best or not stopping):
            return
        self.display.say(
            f"Validation starts anew, from the model after {rows:,} rows: {evaluation}"
        )
        progress.validations = [(rows, evaluation.logloss, evaluation.auc)]
        if stopping:
            progress.best = self.state.checkpoint
        self.state.write(self.folder)

    def _validate(self) -> bool:
        """Validates the live model, and returns whether early stopping must keep it."""
        progress, evaluation = self._progress, self.evaluate("valid")
        progress.validations.append((progress.rows, evaluation.logloss, evaluation.auc))
        self._validations[progress.rows] = evaluation
        self.display.say(*evaluation.lines(f"Validation after {progress.rows:,} rows: "))
        if self.charts is not None:
            self.charts.log_evaluation(progress.rows, "valid", evaluation)
        return self.options.patience is not None and progress.validations_since_best == 0

    def _save(self, best: bool) -> None:
        assert self.folder is not None
        progress = self._progress
        path = self.folder / progress.next_checkpoint
        if self._is_custom:  # It may have state that only the workers hold.
            self.workers.call("save", str(path))
        else:
            self.client.save(path)
        progress.checkpoint = progress.next_checkpoint
        progress.updates = updates_of(self.client, self.names)
        if best or self.options.patience is None:
            progress.best = progress.checkpoint if best else None
        if self.charts is not None:
            self.charts.flush()
        self.state.write(self.folder)
        self._saved_at = time.monotonic()

    def _due(self, period: int | None) -> bool:
        return period is not None and self._progress.steps % period == 0

    @property
    def _label(self) -> str:
        return f"Epoch {self._progress.epoch + 1}/{self.options.epochs}"

    @staticmethod
    def _figures(sums: _LossWindow, now: float) -> str:
        loss, speed = sums.means(now)
        return f"loss {loss:.4f}, {speed:,.0f} examples/s"


def updates_of(client: "Client", names: Collection[str]) -> int:
    """Returns how many updates the cluster has applied to the model that has these parameters."""
    held = client.status()["parameters"]
    return max((int(held[name]["step"]) for name in names if name in held), default=0)
