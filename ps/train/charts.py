"""A run's curves, as TensorBoard logs and as a picture. Their x axis is rows trained on."""

import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ps.errors import StorageError
from ps.train.metrics import FIGURES, Evaluation
from ps.train.model_folder import Progress

LOGS, PICTURE = "logs", "training.png"


class Charts:
    """Writes a run's TensorBoard logs and its picture into the `--out` folder."""

    def __init__(self, folder: Path, rows: int) -> None:
        self._folder = folder
        self._writer = EventFileWriter(str(folder / LOGS), flush_secs=5)
        # This makes TensorBoard forget what an earlier run logged beyond its last checkpoint.
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=rows + 1, session_log=start))

    def log(self, rows: int, group: str, **scalars: float | None) -> None:
        values = [
            Summary.Value(tag=f"{group}/{name}", simple_value=value)
            for name, value in scalars.items()
            if value is not None
        ]
        event = Event(wall_time=time.time(), step=rows, summary=Summary(value=values))
        self._writer.add_event(event)

    def log_evaluation(self, rows: int, group: str, evaluation: Evaluation) -> None:
        self.log(rows, group, **{key: getattr(evaluation, key) for key in FIGURES})
        for label, own in evaluation.labels.items():
            self.log_evaluation(rows, f"{group}/{label}", own)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def draw(self, progress: Progress, test: tuple[int, float, float | None] | None = None) -> None:
        """Writes the picture. `test` has the rows trained on, and the test's log loss and AUC."""
        figure = Figure(figsize=(12, 3.6), layout="constrained")
        loss, auc, speed = figure.subplots(1, 3, sharex=True)
        rows, losses, speeds = zip(*progress.curve, strict=True)
        loss.plot(rows, losses, color="C0", label="training")
        speed.plot(rows, speeds, color="C0")
        tests = [test] if test else []
        for label, style, points in (
            ("validation", "C1o-", progress.validations),
            ("test", "C2D", tests),
        ):
            if points:
                rows, losses, aucs = zip(*points, strict=True)
                loss.plot(rows, losses, style, label=label)
                auc.plot(rows, aucs, style, label=label)
        for axes, title in ((loss, "Log loss"), (auc, "AUC"), (speed, "Examples per second")):
            axes.set(title=title, xlabel="rows trained on")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            if axes is not speed and axes.lines:
                axes.legend()
        if not auc.lines:
            auc.text(0.5, 0.5, "needs --valid or --test", ha="center", transform=auc.transAxes)
        speed.set(xlim=(0, None), ylim=(0, None))
        speed.yaxis.set_major_formatter(EngFormatter(sep=""))
        try:
            figure.savefig(self._folder / PICTURE, dpi=110)
        except OSError as error:
            raise StorageError(f"cannot write {self._folder / PICTURE}: {error.strerror}") from None
