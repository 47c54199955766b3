"""`--resume`: finds the earlier run, and checks that this one can continue it."""

from dataclasses import replace

from ps.errors import ConflictError
from ps.train.data import Dataset, Schema
from ps.train.display import Display
from ps.train.model_folder import MODEL_FILE, Progress, RunState
from ps.train.options import TrainOptions


def earlier_run(options: TrainOptions, display: Display) -> RunState | None:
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


def initial_state(
    options: TrainOptions, state: RunState | None, data: Dataset, display: Display
) -> RunState:
    """Returns a new state, or the earlier run's once it is known to fit these files and flags."""
    if state is None:
        return RunState(
            options.model_config, data.schema, options.reading.shuffle_rows, Progress(data.count())
        )
    progress = state.progress
    if _trained_columns(data.schema) != _trained_columns(state.schema):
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


def _trained_columns(schema: Schema) -> Schema:
    """Returns what must stay the same. A label may be renamed, if it is the only one."""
    return replace(schema, label=schema.label if schema.more_labels else "", ignored=())
