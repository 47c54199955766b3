"""Carries out one `shardwell train`: opens the files, starts the processes, trains and reports."""

import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ps
from ps.errors import ConflictError
from ps.protocol.namespaces import DEFAULT
from ps.train.data import Dataset, write_click_log
from ps.train.display import Display
from ps.train.loop import TrainingLoop, updates_of
from ps.train.metrics import NO_GAUC, figures_of
from ps.train.model_folder import LOCK_FILE, RunState, lock_folder
from ps.train.options import TrainOptions, WorkerConfig
from ps.train.ray_workers import RayWorkers
from ps.train.resuming import earlier_run, initial_state
from ps.train.worker_pool import LocalWorkers, WorkerPool

if TYPE_CHECKING:
    from ps.client.client import Client
    from ps.train.warm_start import WarmStart

_GENERATED_ROWS = {"train": 200_000, "valid": 20_000, "test": 20_000}


def train(options: TrainOptions, display: Display) -> dict[str, Any]:
    """Trains, and returns the figures of `--json`. It leaves no process or temporary file."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwell-train-")))
        out = options.out and options.out.absolute()
        if out is not None:
            stack.enter_context(lock_folder(out))
        earlier = earlier_run(options, display)
        datasets = _open_datasets(
            options if options.train else _with_generated_log(options, scratch, display)
        )
        local = None if options.ray_address else LocalWorkers(options.parallelism.workers)
        if local is not None:
            stack.callback(local.close)
        _check_datasets(options, datasets, display)
        state = initial_state(options, earlier, datasets["train"], display)
        resumed = out / str(state.progress.checkpoint) if out and earlier else None
        names = _check_model(state, datasets["train"], resumed)
        start = None if earlier else _warm_start(options, state, display)
        folder = out or (scratch if options.patience else None)
        restore = start.path if start else resumed

        address, token, workers = _start_cluster(options, restore, local, stack, display)
        # A launch restores into the default namespace, whatever SHARDWELL_NAMESPACE says.
        namespace = DEFAULT if options.address is None else options.namespace
        client = stack.enter_context(
            ps.connect(address, token=token, mode="async", namespace=namespace)
        )
        if local is not None:
            stack.callback(local.close)  # This stops the workers before their cluster.
        if options.address:
            _check_cluster(options, client, state, names, start, display)
            _try_saving(client, state, folder)
        workers.configure(
            _worker_config(options, state, datasets, address, token, client.namespace)
        )
        if start is not None:
            start.bring_over(client, out or scratch, is_restored=not options.address)
        _connect_workers(workers, state, restore, start)
        if options.ray_address:  # Only now does every shard have something to write.
            _try_saving(client, state, folder)

        charts = None
        if out is not None:
            from ps.train.charts import Charts  # It is slow to load.

            charts = stack.enter_context(closing(Charts(out, state.progress.rows)))
        loop = TrainingLoop(
            options, state, client, workers, display, folder, charts, "valid" in datasets, names
        )
        loop.run()
        return _final_report(loop, datasets) | {"init_from": start and start.report()}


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


def _check_model(state: RunState, data: Dataset, resumed: Path | None) -> list[str]:
    """Tries a user's class, and returns the names by which the cluster will know the model."""
    if not state.model_config.is_custom:
        return list(state.model_config.tables)
    from ps.train.models import Model  # Otherwise this process does without PyTorch.
    from ps.train.outline import TRIAL_ROWS, Outline, check_same_parts, try_out

    model = Model(state.model_config, state.schema)
    outline = Outline.of(model.module)
    try_out(model, next(data.batches(TRIAL_ROWS)))
    if resumed:
        check_same_parts(model.module, resumed)
    return [*outline.tables, *outline.dense]


def _warm_start(options: TrainOptions, state: RunState, display: Display) -> "WarmStart | None":
    if options.init_from is None:
        return None
    from ps.train.warm_start import WarmStart

    start = WarmStart(options.init_from, state.model_config, state.schema)
    display.say(*start.lines())
    return start


def _start_cluster(
    options: TrainOptions,
    restore: Path | None,
    local: LocalWorkers | None,
    stack: ExitStack,
    display: Display,
) -> tuple[str, str | None, WorkerPool]:
    """Launches a cluster unless `--address` names one. Returns its address, token and workers."""
    if local and options.address is not None:
        return options.address, None, local
    shards = options.shards or 2
    display.say(f"Starting {shards} shard{'s' * (shards > 1)}.")
    chosen = {"device": options.device, "durability": options.durability}
    given: dict[str, Any] = {option: value for option, value in chosen.items() if value}
    if local:
        cluster = stack.enter_context(ps.launch(shards, restore=restore, **given))
        return cluster.address, cluster.token, local
    given |= {"shards": shards, "restore": restore, "nodes": options.nodes or 1}
    given |= {"ray_address": options.ray_address, "checkpoint_root": options.out}
    workers = stack.enter_context(closing(RayWorkers(options.parallelism, given, display.say)))
    return workers.address, workers.token, workers


def _check_cluster(
    options: TrainOptions,
    client: "Client",
    state: RunState,
    names: list[str],
    start: "WarmStart | None",
    display: Display,
) -> None:
    """Checks what a cluster that was already running holds under the model's names."""
    progress, updates = state.progress, updates_of(client, names)
    if progress.checkpoint is not None:
        if updates != progress.updates:
            raise ConflictError(
                f"the cluster's model has had {updates:,} updates and the checkpoint's"
                f" {progress.updates:,}: bring that back with `shardwell restore"
                f" {options.out}/{progress.checkpoint}`, or resume without --address"
            )
    elif updates and start is None:
        display.say(f"Note: the cluster holds a model after {updates:,} updates; this continues it")
    elif updates and start and updates != start.updates:
        raise ConflictError(
            f"--init-from would replace the cluster's model, which has had {updates:,} updates and "
            "is not the one in that folder: give another --namespace, or drop it first"
        )


def _try_saving(client: "Client", state: RunState, folder: Path | None) -> None:
    """Shows before any training whether the shards can write to our folder."""
    if folder is not None and state.progress.checkpoint is None:
        client.save(folder / state.progress.next_checkpoint)
        state.prune(folder)


def _worker_config(
    options: TrainOptions,
    state: RunState,
    datasets: dict[str, Dataset],
    address: str,
    token: str | None,
    namespace: str,
) -> WorkerConfig:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return WorkerConfig(
        address=address,
        token=token,
        namespace=namespace,
        model_config=state.model_config,
        parallelism=options.parallelism,
        datasets=datasets,
        fingerprints={f.path: f.fingerprint() for data in datasets.values() for f in data.files},
        shared_file=str(options.out.absolute() / LOCK_FILE) if options.out else None,
        working_directory=os.getcwd(),
        import_paths=[os.path.abspath(path) for path in paths if path],
    )


def _connect_workers(
    workers: WorkerPool, state: RunState, restore: Path | None, start: "WarmStart | None"
) -> None:
    """Has the workers declare the model, and take up the state that the shards do not hold."""
    if start is not None:
        workers.call("connect", "update" if start.keeps_state else "reset", start.buffers)
    elif restore and state.model_config.is_custom:
        from ps.train.outline import buffers_in

        workers.call("connect", "error", buffers_in(restore))
    else:
        workers.call("connect", "error", b"")


def _final_report(loop: TrainingLoop, datasets: dict[str, Dataset]) -> dict[str, Any]:
    """Tests the model that is kept, draws the picture, and returns the figures of `--json`."""
    options, progress = loop.options, loop.state.progress
    rows, best = progress.kept_rows, loop.earlier_best
    if best is not None:
        stopped = "Stopped early. " * loop.stopped_early
        loop.display.say(f"{stopped}The model kept is the best one, after {rows:,} rows.")
    test = loop.evaluate("test", best) if "test" in datasets else None
    if loop.charts is not None:
        if test is not None:
            loop.charts.log_evaluation(progress.rows, "test", test)
        loop.charts.draw(progress, (rows, test.logloss, test.auc) if test else None)
    status = loop.client.status()
    stalenesses = [shard.get("staleness") for shard in status["shards"]]  # One may be restarting.
    if test and options.reading.group and test.gauc is None:
        loop.display.say(NO_GAUC)
    held = (status["parameters"].get(name) for name in loop.names)
    tables = [one for one in held if one and one["kind"] == "table"]
    return {
        **figures_of(test),
        **figures_of(loop.kept_validation(), "valid_"),
        **{f"{n}_rows": datasets[n].count() if n in datasets else 0 for n in _GENERATED_ROWS},
        "examples": progress.rows,
        "examples_per_second": progress.rows / progress.seconds,
        "stopped_early": loop.stopped_early,
        "staleness": max(filter(None, stalenesses), key=itemgetter("count"), default=None),
        "table_rows": sum(table["rows"] for table in tables),
        "table_bytes": sum(table["bytes"] for table in tables),
        "worker_peak_bytes": max(loop.workers.call("finish")),
        "generated": not options.train,
        "out": options.out and str(options.out),
    }
