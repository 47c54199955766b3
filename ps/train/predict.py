"""Scores files with a saved model, with no cluster."""

import gzip
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import ps
import ps.torch
from ps.errors import InvalidError, StorageError
from ps.train.data import Dataset, ReadOptions
from ps.train.display import Display
from ps.train.metrics import NO_GAUC, SCORING_ROWS, Scored, figures_of, measure, probabilities
from ps.train.model_folder import RunState
from ps.train.models import Model
from ps.train.outline import check_same_parts
from ps.train.spreadsheet import as_text, quoted

SCORE = "probability"


def predict(
    folder: Path,
    patterns: Sequence[str],
    reading: ReadOptions,
    display: Display,
    *,
    out: Path | None,
    keep: Sequence[str],
    raw: bool,
    model_name: str | None = None,
) -> dict[str, Any]:
    """Writes one line for each row, in order, and returns the figures of `--json`."""
    state = RunState.read(folder)
    model_config, labels = state.model_config.named(model_name), state.schema.labels
    columns = [f"{SCORE}_{label}" for label in labels] if len(labels) > 1 else [SCORE]
    data = Dataset.open(patterns, reading, state.schema, need_label=False)
    keep = list(dict.fromkeys(keep))
    if twice := [name for name in keep if name in columns]:
        raise InvalidError(f"--keep {twice[0]} would give two columns that name: leave it out")
    if out and out.exists() and any(out.samefile(file.path) for file in data.files):
        raise InvalidError(f"--out {out} is one of the files to score: give another")
    batches = data.batches(SCORING_ROWS, keep=keep)
    with redirect_stdout(sys.stderr):  # What a user's module prints must stay out of the scores.
        model = Model(model_config, state.schema)
        check_same_parts(model.module, folder / state.checkpoint)
        ps.torch.bind(ps.load(folder / state.checkpoint), model.module).eval()
    rows = data.count()
    for note in data.notes:
        display.say(f"Note: {note}")
    cell = quoted if raw else lambda text: quoted(as_text(text))
    scored: list[Scored] = []
    # Without --out, a progress bar would be drawn over the scores.
    bar = display.bar(0, rows) if out else nullcontext()
    with _opened(out) as file, redirect_stdout(sys.stderr), bar:
        file.write(",".join(map(cell, [*keep, *columns])) + "\n")
        for number, batch in enumerate(batches):
            odds = model.score(batch)
            by_label = probabilities(odds).reshape(len(batch), -1).T.tolist()
            scores = ([f"{p:.9g}" for p in own] for own in by_label)
            kept = (map(cell, batch.text[name]) for name in keep)
            file.writelines(",".join(row) + "\n" for row in zip(*kept, *scores, strict=True))
            if batch.labels is not None:
                scored.append(Scored.of(batch, odds))
            display.advance(number * SCORING_ROWS + len(batch), "Scoring", "")
    evaluation, done = measure(scored, labels) if scored else None, f"Scored {rows:,} rows"
    display.say(*evaluation.lines(f"{done}: ") if evaluation else [done])
    if reading.group and not (evaluation and evaluation.gauc is not None):
        display.say(NO_GAUC)
    return {**figures_of(evaluation), "rows": rows, "out": out and str(out)}


@contextmanager
def _opened(path: Path | None) -> Iterator[TextIO]:
    """Opens standard output, or a file that appears under its name only when it is complete."""
    if path is None:
        yield sys.stdout
        return
    if path.suffix in (".parquet", ".xlsx", ".tsv"):
        raise InvalidError(f"--out {path}: the scores are CSV, so name it .csv or .csv.gz")
    direct = path.exists() and not path.is_file()  # A pipe or a device cannot be replaced.
    target = path.resolve()
    draft = path if direct else target.with_name(f".{target.name}.{os.getpid()}.tmp")
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(draft, "wt", encoding="utf-8", newline="") as file:
            yield file
        if not direct:
            draft.replace(target)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not direct:
            draft.unlink(missing_ok=True)
