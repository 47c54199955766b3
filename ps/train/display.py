"""What the trainer shows while it runs. All of it goes to standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ps.train.data import Schema

_LINE_SECONDS = 30.0  # With no terminal to draw a bar on, progress is printed at this interval.


class Display:
    """Prints messages, and shows progress as a bar on a terminal or else as occasional lines."""

    def __init__(self, printable: Callable[[str], str]) -> None:
        self._printable = printable  # Names from a user's files must not act on the terminal.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[figures]}"),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", figures="")
        self._last_line = time.monotonic()

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(self._printable(line), soft_wrap=True)
        self._last_line = time.monotonic()

    def columns(self, schema: Schema) -> None:
        """Prints the columns' names, grouped by their role."""
        names: dict[str, list[str]] = {}
        for name, role in schema.describe():
            names.setdefault(role, []).append(name)
        for role, columns in names.items():
            self.say(f"  {role}: {', '.join(columns)}")

    @contextmanager
    def bar(self, done: int, total: int) -> Iterator[None]:
        self._bar.reset(self._task, total=total, completed=done, figures="")
        if self._bar.disable:
            yield
            return
        with self._bar:
            yield

    def advance(self, done: int, label: str, figures: str) -> None:
        self._bar.update(self._task, completed=done, description=label, figures=figures)
        if self._bar.disable and time.monotonic() > self._last_line + _LINE_SECONDS:
            self.say(f"{label} ({self._bar.tasks[0].percentage:.0f}% done) {figures}")
