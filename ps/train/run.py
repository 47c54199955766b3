"""Carries out one `shardwell train`: opens the files, starts the processes, trains and reports."""

import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ps
from ps.errors import ConflictError
from ps.protocol.namespaces import DEFAULT
from ps.train.data import Dataset, write_click_log
from ps.train.display import Display
from ps.train.loop import TrainingLoop, updates_of
from ps.train.metrics import Evaluation
from ps.train.model_folder import MODEL_FILE, Progress, RunState, lock_folder
from ps.train.options import TrainOptions, WorkerConfig
from ps.train.worker_pool import WorkerPool

if TYPE_CHECKING:
    from ps.client.client import Client

_GENERATED_ROWS = {"train": 200_000, "valid": 20_000, "test": 20_000}


def train(options: TrainOptions, display: Display) -> dict[str, Any]:
    """Trains, and returns the figures of `--json`. It leaves no process or temporary file."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwell-train-")))
        out = options.out and options.out.absolute()
        if out is not None:
            stack.enter_context(lock_folder(out))
        earlier = _earlier_run(options, display)
        datasets = _open_datasets(
            options if options.train else _with_generated_log(options, scratch, display)
        )
        workers = stack.enter_context(WorkerPool(options.parallelism.workers))
        _check_datasets(options, datasets, display)
        state = _initial_state(options, earlier, datasets["train"], display)
        folder = out or (scratch if options.patience else None)

        address, token = _start_cluster(options, state, stack, display)
        # A launch restores into the default namespace, whatever SHARDWELL_NAMESPACE says.
        namespace = DEFAULT if options.address is None else options.namespace
        client = stack.enter_context(
            ps.connect(address, token=token, mode="async", namespace=namespace)
        )
        stack.callback(workers.close)  # This stops the workers before their cluster.
        if options.address is not None:
            _check_cluster(options, client, state, folder, display)
        # The workers share half of the cores. The number of threads changes how sums round, so it
        # must not depend on the number of shards.
        threads = min(4, max(1, len(os.sched_getaffinity(0)) // (2 * options.parallelism.workers)))
        workers.configure(
            WorkerConfig(
                address,
                token,
                client.namespace,
                options.model_config,
                options.parallelism,
                datasets,
                threads,
            )
        )

        charts = None
        if out is not None:
            from ps.train.charts import Charts  # It is slow to load.

            charts = stack.enter_context(closing(Charts(out, state.progress.rows)))
        loop = TrainingLoop(
            options, state, client, workers, display, folder, charts, "valid" in datasets
        )
        loop.run()
        return _final_report(loop, datasets)


def _with_generated_log(options: TrainOptions, folder: Path, display: Display) -> TrainOptions:
    display.say("No file was named, so this trains on a generated click log.")
    files: dict[str, Any] = {name: (str(folder / f"{name}.csv"),) for name in _GENERATED_ROWS}
    for seed, (name, rows) in enumerate(_GENERATED_ROWS.items()):
        write_click_log(files[name][0], rows, seed=seed)
    return replace(options, **files)


def _open_datasets(options: TrainOptions) -> dict[str, Dataset]:
    datasets = {"train": Dataset.open(options.train, options.reading)}
    schema = datasets["train"].schema
    options.model_config.check_columns(schema)
    for name, patterns in (("valid", options.valid), ("test", options.test)):
        if patterns:
            datasets[name] = Dataset.open(patterns, options.reading, schema)
    return datasets


def _check_datasets(options: TrainOptions, datasets: dict[str, Dataset], display: Display) -> None:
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
    parallelism = options.parallelism
    if parallelism.mode == "sync" and parallelism.step_rows != parallelism.batch_size:
        display.say(
            f"Note: a round has {parallelism.step_rows} rows, the nearest above --batch-size that"
            f" {parallelism.workers} workers can share equally"
        )


def _earlier_run(options: TrainOptions, display: Display) -> RunState | None:
    """Returns the run in `--out` that is to be resumed, if there is one."""
    if options.out is None or not (options.out / MODEL_FILE).exists():
        if options.resume:
            display.say(
                f"{options.out} holds no checkpoint yet, so this starts from the beginning."
            )
        return None
    if not options.resume:
        raise ConflictError(
            f"{options.out} already holds a model: continue it with --resume, or give another --out"
        )
    state = RunState.read(options.out)
    if differences := state.model_config.differences(options.model_config):
        raise ConflictError(
            f"{options.out} was trained with {', '.join(differences)}: resume with the same options"
        )
    return state


def _initial_state(
    options: TrainOptions, state: RunState | None, data: Dataset, display: Display
) -> RunState:
    """Returns a new state, or the earlier run's once it is known to fit these files and flags."""
    if state is None:
        return RunState(
            options.model_config, data.schema, options.reading.shuffle_rows, Progress(data.count())
        )
    progress = state.progress
    if replace(data.schema, label="", ignored=()) != replace(state.schema, label="", ignored=()):
        columns = "; ".join(f"{name} {role}" for name, role in state.schema.describe())
        raise ConflictError(f"{options.out} was trained on other columns ({columns}): use the same")
    place = f"row {progress.row:,} of epoch {progress.epoch + 1}"
    order = progress.train_rows, state.shuffle_rows
    if progress.row and (data.count(), options.reading.shuffle_rows) != order:
        raise ConflictError(
            f"{options.out} stopped at {place}, in files of {order[0]:,} rows with --shuffle-rows"
            f" {order[1]}: finish that epoch with the same ones"
        )
    step_rows = options.parallelism.step_rows
    if progress.row % step_rows:
        raise ConflictError(
            f"{options.out} stopped at {place}, which steps of {step_rows:,} rows do not"
            " reach: resume with the earlier --batch-size, --workers and --mode"
        )
    progress.train_rows, state.shuffle_rows = data.count(), options.reading.shuffle_rows
    if progress.epoch < options.epochs:
        display.say(f"Resuming at {place}.")
    else:
        display.say(f"{options.out} has had its epochs; a higher --epochs would train it further.")
    return state


def _start_cluster(
    options: TrainOptions, state: RunState, stack: ExitStack, display: Display
) -> tuple[str, str | None]:
    """Launches a cluster unless `--address` names one, and returns its address and token."""
    if options.address is not None:
        return options.address, None
    shards, checkpoint = options.shards or 2, state.progress.checkpoint
    display.say(f"Starting {shards} shard{'s' * (shards > 1)}.")
    chosen = {"device": options.device, "durability": options.durability}
    given: dict[str, Any] = {option: value for option, value in chosen.items() if value}
    restore = options.out / checkpoint if options.out and checkpoint else None
    cluster = stack.enter_context(ps.launch(shards, restore=restore, **given))
    return cluster.address, cluster.token


def _check_cluster(
    options: TrainOptions, client: "Client", state: RunState, folder: Path | None, display: Display
) -> None:
    """Checks a cluster that was already running, before any training.

    When resuming, it must hold the checkpoint's model. Otherwise a trial save shows whether it can
    write to our folder.
    """
    progress, updates = state.progress, updates_of(client, options)
    if progress.checkpoint is not None:
        if updates != progress.updates:
            raise ConflictError(
                f"the cluster's model has had {updates:,} updates and the checkpoint's"
                f" {progress.updates:,}: bring that back with `shardwell restore"
                f" {options.out}/{progress.checkpoint}`, or resume without --address"
            )
        return
    if updates:
        display.say(f"Note: the cluster holds a model after {updates:,} updates; this continues it")
    if folder is not None:
        client.save(folder / progress.next_checkpoint)
        state.prune(folder)


def _final_report(loop: TrainingLoop, datasets: dict[str, Dataset]) -> dict[str, Any]:
    """Tests the model that is kept, draws the picture, and returns the figures of `--json`."""
    options, progress = loop.options, loop.state.progress
    rows, best = progress.kept_rows, loop.earlier_best
    if best is not None:
        stopped = "Stopped early. " * loop.stopped_early
        loop.display.say(f"{stopped}The model kept is the best one, after {rows:,} rows.")
    test: Evaluation | None = loop.evaluate("test", best) if "test" in datasets else None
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
        "table_rows": sum(held[name]["rows"] for name in options.model_config.tables),
        "table_bytes": sum(held[name]["bytes"] for name in options.model_config.tables),
        "worker_peak_bytes": max(loop.workers.call("finish")),
        "generated": not options.train,
        "out": options.out and str(options.out),
    }
