"""One `shardwell train`, from its files to its figures."""

import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ps
from ps.errors import ConflictError
from ps.train.data import Dataset, write_click_log
from ps.train.display import Display
from ps.train.job import Assignment, Job
from ps.train.loop import Loop, updates_of
from ps.train.metrics import Quality
from ps.train.saved import MODEL_FILE, Progress, Saved, claimed
from ps.train.worker_pool import WorkerPool

if TYPE_CHECKING:
    from ps.client.client import Client

_GENERATED_ROWS = {"train": 200_000, "valid": 20_000, "test": 20_000}


def train(job: Job, display: Display) -> dict[str, Any]:
    """Returns the figures of `--json`. Whatever happens, no process or temporary file is left."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwell-train-")))
        out = job.out and job.out.absolute()
        if out is not None:
            stack.enter_context(claimed(out))
        earlier = _earlier_run(job, display)
        datasets = _open(job if job.train else _with_generated_log(job, scratch, display))
        crew = stack.enter_context(WorkerPool(job.pace.workers))
        _check(job, datasets, display)
        saved = _starting_point(job, earlier, datasets["train"], display)
        folder = out or (scratch if job.patience else None)

        address, token = _cluster(job, saved, stack, display)
        client = stack.enter_context(ps.connect(address, token=token, mode="async"))
        stack.callback(crew.close)  # before their cluster goes
        if job.address is not None:
            _check_cluster(job, client, saved, folder, display)
        # Half of the cores. Threads change how sums round, so the shards must not decide them.
        threads = min(4, max(1, len(os.sched_getaffinity(0)) // (2 * job.pace.workers)))
        crew.assign(Assignment(address, token, job.recipe, job.pace, datasets, threads))

        charts = None
        if out is not None:
            from ps.train.charts import Charts  # slow to load

            charts = stack.enter_context(closing(Charts(out, saved.progress.rows)))
        loop = Loop(job, saved, client, crew, display, folder, charts, "valid" in datasets)
        loop.run()
        return _conclude(loop, datasets)


def _with_generated_log(job: Job, folder: Path, display: Display) -> Job:
    display.say("No file was named, so this trains on a generated click log.")
    files: dict[str, Any] = {name: (str(folder / f"{name}.csv"),) for name in _GENERATED_ROWS}
    for seed, (name, rows) in enumerate(_GENERATED_ROWS.items()):
        write_click_log(files[name][0], rows, seed=seed)
    return replace(job, **files)


def _open(job: Job) -> dict[str, Dataset]:
    datasets = {"train": Dataset.open(job.train, job.reading)}
    schema = datasets["train"].schema
    job.recipe.check_columns(schema)
    for name, patterns in (("valid", job.valid), ("test", job.test)):
        if patterns:
            datasets[name] = Dataset.open(patterns, job.reading, schema)
    return datasets


def _check(job: Job, datasets: dict[str, Dataset], display: Display) -> None:
    """Reads every row, so that a bad one stops the run before it has begun."""
    display.say("Columns:")
    display.columns(datasets["train"].schema)
    display.say("Rows: " + ", ".join(f"{d.count():,} {name}" for name, d in datasets.items()))
    for note in dict.fromkeys(note for data in datasets.values() for note in data.notes):
        display.say(f"Note: {note}")
    trained = {file.path for file in datasets["train"].files}
    for name in ("valid", "test"):
        for file in datasets[name].files if name in datasets else ():
            if file.path in trained:
                display.say(f"Note: {file.name} is trained on too, so --{name} flatters the model")
    pace = job.pace
    if pace.mode == "sync" and pace.step_rows != pace.batch_size:
        display.say(
            f"Note: a round has {pace.step_rows} rows, the nearest above --batch-size that"
            f" {pace.workers} workers can share equally"
        )


def _earlier_run(job: Job, display: Display) -> Saved | None:
    if job.out is None or not (job.out / MODEL_FILE).exists():
        if job.resume:
            display.say(f"{job.out} holds no checkpoint yet, so this starts from the beginning.")
        return None
    if not job.resume:
        raise ConflictError(
            f"{job.out} already holds a model: continue it with --resume, or give another --out"
        )
    saved = Saved.read(job.out)
    if differences := saved.recipe.differences(job.recipe):
        raise ConflictError(
            f"{job.out} was trained with {', '.join(differences)}: resume with the same options"
        )
    return saved


def _starting_point(job: Job, saved: Saved | None, data: Dataset, display: Display) -> Saved:
    if saved is None:
        return Saved(job.recipe, data.schema, job.reading.shuffle_rows, Progress(data.count()))
    progress = saved.progress
    if replace(data.schema, label="", ignored=()) != replace(saved.schema, label="", ignored=()):
        columns = "; ".join(f"{name} {role}" for name, role in saved.schema.describe())
        raise ConflictError(f"{job.out} was trained on other columns ({columns}): use the same")
    place = f"row {progress.row:,} of epoch {progress.epoch + 1}"
    order = progress.train_rows, saved.shuffle_rows
    if progress.row and (data.count(), job.reading.shuffle_rows) != order:
        raise ConflictError(
            f"{job.out} stopped at {place}, in files of {order[0]:,} rows with --shuffle-rows"
            f" {order[1]}: finish that epoch with the same ones"
        )
    if progress.row % job.pace.step_rows:
        raise ConflictError(
            f"{job.out} stopped at {place}, which steps of {job.pace.step_rows:,} rows do not"
            " reach: resume with the earlier --batch-size, --workers and --mode"
        )
    progress.train_rows, saved.shuffle_rows = data.count(), job.reading.shuffle_rows
    if progress.epoch < job.epochs:
        display.say(f"Resuming at {place}.")
    else:
        display.say(f"{job.out} has had its epochs; a higher --epochs would train it further.")
    return saved


def _cluster(job: Job, saved: Saved, stack: ExitStack, display: Display) -> tuple[str, str | None]:
    """The address and the token."""
    if job.address is not None:
        return job.address, None
    shards, checkpoint = job.shards or 2, saved.progress.checkpoint
    display.say(f"Starting {shards} shard{'s' * (shards > 1)}.")
    chosen = {"device": job.device, "durability": job.durability}
    options: dict[str, Any] = {option: value for option, value in chosen.items() if value}
    restore = job.out / checkpoint if job.out and checkpoint else None
    cluster = stack.enter_context(ps.launch(shards, restore=restore, **options))
    return cluster.address, cluster.token


def _check_cluster(
    job: Job, client: "Client", saved: Saved, folder: Path | None, display: Display
) -> None:
    """A cluster that was already running may hold anything, and may not save where we do."""
    progress, updates = saved.progress, updates_of(client, job)
    if progress.checkpoint is not None:
        if updates != progress.updates:
            raise ConflictError(
                f"the cluster's model has had {updates:,} updates and the checkpoint's"
                f" {progress.updates:,}: start a cluster from {job.out}/{progress.checkpoint},"
                " or resume without --address"
            )
        return
    if updates:
        display.say(f"Note: the cluster holds a model after {updates:,} updates; this continues it")
    if folder is not None:
        client.save(folder / progress.next_checkpoint)
        saved.prune(folder)


def _conclude(loop: Loop, datasets: dict[str, Dataset]) -> dict[str, Any]:
    job, progress = loop.job, loop.saved.progress
    rows, best = progress.kept_rows, loop.earlier_best
    if best is not None:
        stopped = "Stopped early. " * loop.stopped_early
        loop.display.say(f"{stopped}The model kept is the best one, after {rows:,} rows.")
    test: Quality | None = loop.evaluate("test", best) if "test" in datasets else None
    if loop.charts is not None:
        if test is not None:
            loop.charts.log(progress.rows, "test", logloss=test.logloss, auc=test.auc)
        loop.charts.draw(progress, (rows, test.logloss, test.auc) if test else None)
    valid = progress.kept_validation or (rows, None, None)
    held = loop.client.status()["parameters"]
    return {
        "auc": test and test.auc,
        "logloss": test and test.logloss,
        "valid_auc": valid[2],
        "valid_logloss": valid[1],
        **{f"{n}_rows": datasets[n].count() if n in datasets else 0 for n in _GENERATED_ROWS},
        "examples": progress.rows,
        "examples_per_second": progress.rows / progress.seconds,
        "stopped_early": loop.stopped_early,
        "table_rows": sum(held[name]["rows"] for name in job.recipe.tables),
        "table_bytes": sum(held[name]["bytes"] for name in job.recipe.tables),
        "worker_peak_bytes": max(loop.crew.call("finish")),
        "generated": not job.train,
        "out": job.out and str(job.out),
    }
