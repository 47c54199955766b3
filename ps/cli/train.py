"""The `shardwell train` command."""

import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ps import limits
from ps.cli import reading
from ps.cli.common import Json, print_json, printable
from ps.errors import ConflictError, InvalidError

if TYPE_CHECKING:
    from ps.train.model_config import ModelConfig


def _model_option(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Model", **options)


def _table_option(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Tables", **options)


def _run_option(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Run", **options)


def _cluster_option(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Cluster", **options)


def train(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Files, folders or globs to train on; by default a generated log."),
    ] = None,
    test: Annotated[list[str] | None, _run_option("Files to measure the final model on.")] = None,
    valid: Annotated[
        list[str] | None, _run_option("Files to validate on after each epoch.")
    ] = None,
    epochs: Annotated[int, _run_option("Passes over the data, in all.", min=1)] = 1,
    batch_size: Annotated[
        int, _run_option("Rows in one update: a worker's, or a whole synchronous round's.", min=1)
    ] = 256,
    valid_every: Annotated[int | None, _run_option("Also validate every N steps.", min=1)] = None,
    patience: Annotated[
        int | None,
        _run_option("Stop after N validations with no lower loss; keep the best.", min=1),
    ] = None,
    out: Annotated[
        Path | None, _run_option("A folder for the model, its logs and a picture.")
    ] = None,
    save_every: Annotated[
        int | None, _run_option("Save every N steps, not every five minutes.", min=1)
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out.", rich_help_panel="Run")
    ] = False,
    init_from: Annotated[
        Path | None,
        _run_option("Start from this earlier --out, whose model's flags become the defaults."),
    ] = None,
    model: Annotated[
        str, _model_option("deepfm, dcn, dlrm, lr, or your own package.module:Class.")
    ] = "deepfm",
    dim: Annotated[int, _model_option("The width of an embedding.", min=1)] = 16,
    optimizer: Annotated[
        str | None,
        _model_option(
            "adagrad (the default), ftrl (the default for lr), rowwise-adagrad, adam, adamw, sgd,"
            " storm or decay-adagrad."
        ),
    ] = None,
    lr: Annotated[
        float | None, _model_option("The learning rate; 0.05 for Adagrad and Ftrl.")
    ] = None,
    l1: Annotated[float, _model_option("Ftrl's L1 penalty, which makes weights exactly 0.")] = 0.0,
    l2: Annotated[float, _model_option("Ftrl's L2 penalty.")] = 0.0,
    seed: Annotated[
        int, _model_option("Seeds the initial values and the shuffling.", min=0, max=2**63 - 1)
    ] = 0,
    dtype: Annotated[str, _table_option("How rows are stored: float32 or bfloat16.")] = "float32",
    min_count: Annotated[int, _table_option("An id gets a row at its Nth update.", min=1)] = 1,
    max_age: Annotated[
        int | None, _table_option("Drop rows not updated in N updates.", min=1)
    ] = None,
    max_rows: Annotated[int | None, _table_option("The most rows in each table.", min=1)] = None,
    evict: Annotated[str, _table_option("Which rows --max-rows drops: lru or lfu.")] = "lru",
    workers: Annotated[
        int, _cluster_option("Processes that train.", min=1, max=limits.WORKERS)
    ] = 1,
    mode: Annotated[
        str, _cluster_option("warmup (async, with turns while the model is young), async or sync.")
    ] = "warmup",
    gpus_per_worker: Annotated[
        int, _cluster_option("GPUs for each worker, which computes on its first.", min=0)
    ] = 0,
    max_staleness: Annotated[
        int | None, _cluster_option("The most steps by which a worker may lead the slowest.", min=0)
    ] = None,
    prefetch: Annotated[
        bool, _cluster_option("Fetch the next batch's rows while computing, one step stale.")
    ] = False,
    pool: Annotated[
        str,
        _cluster_option(
            "Where a cell's rows are added up: worker, or shards for long lists of ids."
        ),
    ] = "worker",
    shards: Annotated[int | None, _cluster_option("Shards to start; by default 2.", min=1)] = None,
    device: Annotated[
        str | None, _cluster_option("The shards' device: cpu (the default) or cuda.")
    ] = None,
    durability: Annotated[
        str | None, _cluster_option("log (the default), checkpoint or fsync.")
    ] = None,
    ray_address: Annotated[
        str | None, _cluster_option("Spread shards and workers over this Ray: HOST:PORT or auto.")
    ] = None,
    nodes: Annotated[
        int | None, _cluster_option("Wait until that Ray has this many nodes.", min=1)
    ] = None,
    address: Annotated[
        str | None, _cluster_option("Use the running cluster at this HOST:PORT.")
    ] = None,
    namespace: Annotated[
        str | None,
        _cluster_option("With --address, the namespace; by default SHARDWELL_NAMESPACE."),
    ] = None,
    label: reading.Label = None,
    weight: reading.Weight = None,
    gauc: reading.Gauc = None,
    numeric: reading.Numeric = None,
    multi: reading.Multi = None,
    multi_separator: reading.MultiSeparator = ",",
    ignore: reading.Ignore = None,
    columns: reading.Columns = None,
    format: reading.Format = None,
    delimiter: reading.Delimiter = None,
    encoding: reading.Encoding = None,
    decimal: reading.Decimal = None,
    quotes: reading.Quotes = True,
    shuffle_rows: Annotated[
        int, typer.Option(help="Rows shuffled in memory at a time.", rich_help_panel="Files")
    ] = 2**18,
    json: Json = False,
) -> None:
    """Train a click model whose parameters live on the shards."""
    reading.require_extra()
    _check_expansion(files or [], sys.argv)
    from ps.train import run
    from ps.train.data import ReadOptions
    from ps.train.display import Display
    from ps.train.model_folder import MODEL_FILE
    from ps.train.options import Parallelism, TrainOptions

    options = TrainOptions(
        train=tuple(files or ()),
        valid=tuple(valid or ()),
        test=tuple(test or ()),
        reading=ReadOptions(
            label=reading.labels(label),
            weight=weight,
            group=gauc,
            numeric=reading.names(numeric),
            multi=reading.names(multi),
            multi_separator=multi_separator,
            ignore=reading.names(ignore),
            columns=reading.names(columns),
            format=format,
            delimiter=delimiter,
            encoding=encoding,
            decimal=decimal,
            quotes=quotes,
            shuffle_rows=shuffle_rows,
        ),
        model_config=_model_config(context, init_from),
        parallelism=Parallelism(
            workers, mode, max_staleness, batch_size, prefetch, pool, gpus_per_worker
        ),
        epochs=epochs,
        valid_every=valid_every,
        patience=patience,
        save_every=save_every,
        out=out,
        resume=resume,
        init_from=init_from,
        address=address,
        ray_address=ray_address,
        nodes=nodes,
        namespace=namespace,
        shards=shards,
        device=device,
        durability=durability,
    )
    display = Display(printable)
    try:
        # A user's module may print, and standard output is for the result.
        with reading.unwind_on_signals(), redirect_stdout(sys.stderr):
            result = run.train(options, display)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            display.say("Interrupted.")
        if out and (out / MODEL_FILE).exists() and not isinstance(error, ConflictError):
            display.say(f"{out} keeps the last checkpoint; --resume continues from it.")
        raise
    if json:
        print_json(result)
    else:
        _summarize(result)


def _model_config(context: typer.Context, init_from: Path | None) -> "ModelConfig":
    """Takes the flags that were given. The others have their defaults, or the earlier model's."""
    from ps.train.model_config import ModelConfig
    from ps.train.model_folder import RunState

    sources = {one.name: context.get_parameter_source(one.name) for one in fields(ModelConfig)}
    given = {
        name: context.params[name]
        for name, source in sources.items()
        if source and source.name != "DEFAULT"
    }
    if init_from is None:
        return ModelConfig(**given)
    return RunState.read(init_from).model_config.continued(given)


def _check_expansion(files: list[str], words: list[str]) -> None:
    """Refuses `--test part-*`, which a shell turns into one test file and more to train on."""
    for option, first, second in zip(words, words[1:], words[2:], strict=False):
        if option in ("--test", "--valid") and second in files and len(files) > 1:
            raise InvalidError(
                f"{second} follows {option} {first}, and would be trained on: name the training"
                f" files first, and quote the glob or repeat {option}"
            )


def _summarize(result: dict[str, Any]) -> None:
    from ps.train.metrics import Evaluation

    print(f"Trained on {result['examples']:,} rows, {result['examples_per_second']:,.0f} a second.")
    if result["out"] is not None:
        print(f"The model, its logs and a picture are in {printable(result['out'])}.")
    if result["logloss"] is not None:
        print(*map(printable, Evaluation.from_json(result).lines("Test ")), sep="\n")
