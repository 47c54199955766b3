"""Record golden optimizer trajectories from the real Caffe2 CPU operators.

Needs Python 3.9 and a torch wheel that still bundles Caffe2's Python bindings:

    pip install torch==1.10.2 "numpy<1.23" "protobuf<3.21" future six
    python make_golden.py --seed 1 --out caffe2-golden

The seed draws the hyperparameters as well as the data; --shapes and --steps set
the sizes. tests/optim/golden.py reads the output.
"""

import argparse
import itertools
import json
import logging
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from caffe2.python import core, optimizer, workspace

F32 = np.float32
FLT_MAX = float(np.finfo(F32).max)

SHAPE_ROLES = ("matrix", "vector", "column", "wide", "cube")
DEFAULT_SHAPES = "23x7,37,19x1,5x33,7x3x3"
AGGREGATORS = (None, "sum", "mean")

# Caffe2's state blob (minus the parameter name) -> the symbol in docs/optimizers.md.
STATE_NAMES = {
    "_momentum": "m",
    "_moment": "m",
    "_first_moment": "m",
    "_first_mo1ment": "m",  # sic
    "_second_moment": "v",
    "_avg_second_moment": "v",
    "_squared_sum": "h",
    "_avg_squared_sum": "h",
    "_grad_sq_sum": "S",
}


class Draw:
    """Seeded source of short, readable hyperparameter values."""

    def __init__(self, seed):
        self.rng = np.random.RandomState(seed)

    def real(self, low, high):
        return float("%.3g" % self.rng.uniform(low, high))

    def integer(self, low, high):
        return int(self.rng.randint(low, high + 1))


def data_rng(seed, name):
    return np.random.RandomState([seed, zlib.crc32(name.encode())])


# ---------------------------------------------------------------- what to record


def draw_policies(draw, base, unit, horizon):
    """Arguments for all 18 policies; phases last a few multiples of `unit`."""
    real = draw.real

    def span(low, high):
        return draw.integer(low * unit, high * unit)

    def rate(low, high):
        return real(low / unit, high / unit)

    def warmup():
        return dict(
            start_warmup_multiplier=real(0.05, 0.4),
            constant_warmup_num_iter=span(2, 3),
            linear_warmup_num_iter=span(2, 3),
        )

    policies = {
        "fixed": {},
        "step": dict(stepsize=span(2, 4), gamma=real(0.5, 0.9)),
        "exp": dict(gamma=round(1 - rate(0.03, 0.15), 9)),
        "inv": dict(gamma=rate(0.1, 0.6), power=real(0.4, 1.5)),
        "poly": dict(max_iter=horizon + span(0, 3), power=real(0.6, 2.5)),
        "linearWarmup": dict(start_multiplier=real(0.05, 0.4), num_iter=span(4, 7)),
        "constantWarmup": dict(multiplier=real(0.1, 0.4), num_iter=span(3, 6)),
        "pieceWarmup": dict(
            m1=real(0.1, 0.3), n1=span(2, 4), m2=real(0.4, 0.7), n2=span(5, 8), m3=real(0.8, 1.4)
        ),
        "gate": dict(multiplier_1=real(0.1, 0.5), multiplier_2=real(0.6, 1.5), num_iter=span(3, 6)),
        "alter": dict(active_period=span(3, 4), inactive_period=span(1, 2), active_first=False),
        "hill": dict(
            num_iter=span(3, 4),
            start_multiplier=real(0.05, 0.3),
            gamma=rate(0.4, 0.8),
            power=real(0.8, 1.4),
            end_multiplier=real(0.35, 0.5),
        ),
        "slope": dict(
            num_iter_1=span(2, 3),
            multiplier_1=real(0.8, 1.4),
            num_iter_2=span(6, 8),
            multiplier_2=real(0.1, 0.4),
        ),
        "cyclical": dict(max_lr=real(2 * base, 4 * base), stepsize=span(2, 3), decay=real(0.7, 0.95)),
        "cosine": dict(
            min_lr=real(0.05, 0.3),
            max_lr=real(0.7, 1.3),
            period=span(4, 6),
            lr_shrink=real(0.7, 0.95),
        ),
        "constantThenLinearWarmup": warmup(),
        "compositeCyclical": dict(
            warmup(),
            cyclical_max_lr=real(2 * base, 4 * base),
            cyclical_step_size=span(2, 3),
            cyclical_decay=real(0.7, 0.95),
        ),
        "compositeCosine": dict(
            warmup(),
            cosine_min_lr=real(0.05, 0.3),
            cosine_max_lr=real(0.7, 1.3),
            cosine_period=span(3, 4),
            cosine_lr_shrink=real(0.7, 0.95),
        ),
    }
    composite = {"sub_policy_num_iters": [span(2, 3) for _ in range(3)]}
    for position, name in enumerate(("linearWarmup", "inv", "step")):
        arguments = dict(policies[name], policy=name)
        if position:
            arguments["lr_scale"] = real(0.4, 1.6)
        for key, value in arguments.items():
            composite["sub_policy_%d_%s" % (position, key)] = value
    policies["composite"] = composite
    return {name: dict(policy=name, **arguments) for name, arguments in policies.items()}


def draw_cases(draw, steps):
    """The trajectory catalogue: a list of dicts, one per case."""
    real = draw.real
    cases = []

    def add(family, label, shape, kwargs, sparse=False, **data):
        prefix = "decay_adagrad" if family == "DecayAdagrad" else family.lower()
        name = "_".join((prefix, "sparse" if sparse else "dense", label))
        cases.append(
            dict(name=name, optimizer=family, kwargs=kwargs, sparse=sparse, role=shape, data=data)
        )

    def sgd(**extra):
        return dict(base_learning_rate=real(0.03, 0.2), **extra)

    def momentum(**extra):
        return sgd(momentum=real(0.6, 0.95), nesterov=False, **extra)

    def nesterov(**extra):
        return sgd(momentum=real(0.6, 0.95), **extra)  # Nesterov is the default.

    def adagrad(**extra):
        return dict(alpha=real(0.05, 0.3), epsilon=real(0.01, 0.2), **extra)

    def ftrl(**extra):
        kwargs = dict(alpha=real(0.2, 0.8), beta=real(0.1, 1.0))
        return {**kwargs, "lambda1": real(0.3, 0.9), "lambda2": real(0.1, 0.8), **extra}

    def adam(**extra):
        betas = dict(beta1=real(0.6, 0.92), beta2=real(0.8, 0.99))
        return dict(alpha=real(0.02, 0.1), epsilon=real(0.005, 0.05), **betas, **extra)

    def storm(**extra):
        kwargs = dict(lr=real(0.3, 0.6), momentum=real(8, 20), beta=real(0.2, 2.0))
        return dict(kwargs, grad_sq_init=real(0.05, 1.0), **extra)

    def decay_adagrad(**extra):
        return dict(alpha=real(0.05, 0.3), beta1=real(0.5, 0.9), epsilon=real(0.02, 0.3), **extra)

    def row_wise(make):
        return lambda **extra: make(rowWise=True, **extra)

    def lars():
        return real(0.1, 0.9)

    def decay_weight():
        return real(0.05, 0.3)

    families = {
        "Sgd": (sgd, "base_learning_rate"),
        "Adagrad": (adagrad, "alpha"),
        "Ftrl": (ftrl, "alpha"),
        "Adam": (adam, "alpha"),
        "Storm": (storm, "lr"),
        "DecayAdagrad": (decay_adagrad, "alpha"),
    }
    roles = itertools.cycle(SHAPE_ROLES)

    for family, (make, rate_name) in families.items():
        # Caffe2 rejects its own integer defaults for the two Ftrl penalties.
        defaults = dict(lambda1=0.0, lambda2=0.0) if family == "Ftrl" else {}
        add(family, "defaults", "column", defaults, scale=0.1)
        add(family, "defaults", "vector", defaults, sparse=True, scale=0.1)
        add(family, "basic", "matrix", make())
        add(family, "zero_grad", "vector", make(), zero_grad=True)
        add(family, "zero_rate", "column", {**make(), rate_name: 0.0})

    sparse_rules = [
        ("Sgd", "plain", sgd),
        ("Sgd", "momentum", momentum),
        ("Sgd", "nesterov", nesterov),
        ("Adagrad", "plain", adagrad),
        ("Adagrad", "rowwise", row_wise(adagrad)),
        ("Ftrl", "plain", ftrl),
        ("Adam", "plain", adam),
        ("Adam", "rowwise", row_wise(adam)),
        ("Storm", "plain", storm),
    ]
    for family, label, make in sparse_rules:
        add(family, label + "_unique", next(roles), make(), sparse=True, unique=True)
        for aggregator in AGGREGATORS:
            kwargs = make(sparse_dedup_aggregator=aggregator)
            name = "%s_dup_%s" % (label, aggregator or "none")
            add(family, name, next(roles), kwargs, sparse=True)
        # Empty slices and all-zero values, under a policy so that the counter shows.
        kwargs = make(sparse_dedup_aggregator=AGGREGATORS[draw.integer(0, 2)])
        if family != "Ftrl":
            kwargs.update(policy="exp", gamma=real(0.8, 0.92))
        add(family, label + "_empty", "column", kwargs, sparse=True, empty=True, zero_grad=True)

    add("Sgd", "momentum", "wide", momentum())
    add("Sgd", "nesterov", "cube", nesterov())
    add("Sgd", "nesterov_zero_grad", "column", nesterov(), zero_grad=True)
    add("Sgd", "lars_momentum", "wide", momentum(lars=lars()))
    add("Sgd", "lars_nesterov", "vector", nesterov(lars=lars()))
    add("Sgd", "lars_offset0", "column", sgd(lars=0.0))
    add("Sgd", "lars_offset0_zero_grad", "vector", nesterov(lars=0.0), zero_grad=True)
    for family in ("Sgd", "Adagrad", "Storm"):
        make = families[family][0]
        add(family, "lars", "matrix", make(lars=lars()))
        add(family, "lars_zero_grad", "column", make(lars=lars()), zero_grad=True)
        add(family, "lars_zero_param", "vector", make(lars=lars()), zero_param=True)
        add(family, "lars_ignored", "column", make(lars=lars()), sparse=True)

    add("Adagrad", "decay", "wide", adagrad(decay=real(0.6, 0.95)))
    add("Adagrad", "decay_weight_decay", "cube", adagrad(decay=real(0.6, 0.95), weight_decay=decay_weight()))
    for role in ("vector", "column", "wide"):
        label = "weight_decay_" + role
        add("Adagrad", label, role, adagrad(weight_decay=decay_weight()))
        add("Adagrad", label, role, adagrad(weight_decay=decay_weight()), sparse=True)
        kwargs = adagrad(weight_decay=decay_weight(), rowWise=True)
        add("Adagrad", "rowwise_" + label, role, kwargs, sparse=True)

    add("Ftrl", "l1_only", "wide", ftrl(lambda2=0.0))
    add("Ftrl", "l2_only", "cube", ftrl(lambda1=0.0))

    add("Adam", "beta1_zero", "cube", {**adam(), "beta1": 0.0})
    add("Adam", "tiny_grad", "vector", dict(alpha=real(0.02, 0.1)), scale=1e-6)
    add("Adam", "iter_val", "column", adam(iter_val=draw.integer(3, 9), policy="inv", gamma=0.2, power=0.5))

    # Small gradients and a large momentum constant push the mixing weight above 1.
    kwargs = dict(lr=real(0.1, 0.105), momentum=real(130, 150), beta=1.0)
    add("Storm", "mix_above_one", "vector", kwargs, scale=0.02)

    for corrected in (True, False):
        label = "weight_decay_" + ("corrected" if corrected else "uncorrected")
        kwargs = decay_adagrad(weight_decay=decay_weight(), bias_correction_first=corrected)
        add("DecayAdagrad", label, "wide" if corrected else "cube", kwargs)
    add("DecayAdagrad", "weight_decay_vector", "vector", decay_adagrad(weight_decay=decay_weight()))
    add("DecayAdagrad", "beta2_ignored", "column", decay_adagrad(beta2=real(0.3, 0.7)))
    add("DecayAdagrad", "dup_none", "matrix", decay_adagrad(weight_decay=decay_weight()), sparse=True)
    add("DecayAdagrad", "empty", "column", decay_adagrad(), sparse=True, empty=True, zero_grad=True)

    base = real(0.04, 0.1)
    policies = draw_policies(draw, base, unit=1, horizon=steps)
    for name, arguments in policies.items():
        add("Sgd", "policy_" + name, "column", {**nesterov(**arguments), "base_learning_rate": base})
    for family, dense_policy, sparse_policy in (
        ("Adagrad", "step", "poly"),
        ("Adam", "linearWarmup", "alter"),
        ("Storm", "inv", "step"),
        ("DecayAdagrad", "exp", "linearWarmup"),
    ):
        make = families[family][0]
        add(family, "policy_" + dense_policy, "vector", make(**policies[dense_policy]))
        add(family, "policy_" + sparse_policy, "vector", make(**policies[sparse_policy]), sparse=True)
    add("Sgd", "lars_policy_poly", "cube", nesterov(lars=lars(), **policies["poly"]))
    return cases


def draw_inputs(rng, shape, steps, sparse, scale=0.5, unique=False, empty=False,
                zero_grad=False, zero_param=False):
    """The initial parameter and one (indices or None, values) pair per step."""
    param = np.zeros(shape, F32) if zero_param else rng.normal(0, 0.5, shape).astype(F32)
    # Some rows are never touched, and a few take most of the traffic.
    live = rng.permutation(shape[0])[: shape[0] - max(1, shape[0] // 6)]
    weights = 1.0 / np.arange(1, len(live) + 1)
    # Rows differ in magnitude, so that a norm over part of them is clearly wrong.
    row_scale = np.exp(rng.uniform(-1, 1, shape[0])).reshape((-1,) + (1,) * (len(shape) - 1))
    gradients = []
    for step in range(steps):
        if not sparse:
            rows = np.arange(shape[0])
        elif empty and step in (0, 5):
            rows = live[:0]
        elif unique:
            rows = rng.permutation(live)[: rng.randint(1, len(live) + 1)]
        else:
            rows = rng.choice(live, rng.randint(4, 21), p=weights / weights.sum())
        values = rng.normal(0, scale, (len(rows),) + shape[1:]) * row_scale[rows]
        if zero_grad and step in (1 if empty else 0, 3):
            values = np.zeros_like(values)
        gradients.append((rows.astype(np.int64) if sparse else None, values.astype(F32)))
    return param, gradients


# ---------------------------------------------------------------- running Caffe2


def fetch_state(caffe2_optimizer):
    state = {}
    for blob in caffe2_optimizer.get_auxiliary_parameters().local:
        suffix, value = str(blob)[len("w"):], workspace.FetchBlob(blob)
        if suffix == "_ftrl_nz":
            state["n"], state["z"] = value[..., 0], value[..., 1]
        else:
            state[STATE_NAMES[suffix]] = value
    return state


def run_trajectory(case, param, gradients):
    """Build a net with Caffe2's optimizer class and run it once per gradient."""
    workspace.ResetWorkspace()
    init_net, net = core.Net("init"), core.Net("train")
    param_blob = init_net.GivenTensorFill([], "w", shape=param.shape, values=param)
    gradient = core.BlobReference("values")
    if case["sparse"]:
        gradient = core.GradientSlice(core.BlobReference("indices"), gradient)
    caffe2_optimizer = getattr(optimizer, case["optimizer"] + "Optimizer")(**case["kwargs"])
    caffe2_optimizer(net, init_net, param_blob, gradient)
    workspace.RunNetOnce(init_net)

    params = []
    for indices, values in gradients:
        if case["sparse"]:
            workspace.FeedBlob("indices", indices)
        workspace.FeedBlob("values", values)
        workspace.RunNetOnce(net)
        params.append(workspace.FetchBlob("w"))

    arrays = {"param0": param, "params": np.stack(params)}
    all_indices, all_values = zip(*gradients)
    if case["sparse"]:
        arrays["indices"] = np.concatenate(all_indices)
        arrays["values"] = np.concatenate(all_values)
        arrays["offsets"] = np.cumsum([0] + [len(rows) for rows in all_indices], dtype=np.int64)
    else:
        arrays["grads"] = np.stack(all_values)
    for name, value in fetch_state(caffe2_optimizer).items():
        arrays["state_" + name] = np.ascontiguousarray(value)
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ArithmeticError("%s is not finite" % case["name"])
    return arrays


def run_operator(name, inputs, **arguments):
    blobs = ["input_%d" % position for position in range(len(inputs))]
    for blob, value in zip(blobs, inputs):
        workspace.FeedBlob(blob, value)
    workspace.RunOperatorOnce(core.CreateOperator(name, blobs, "output", **arguments))
    return workspace.FetchBlob("output").item()


def record_lars_table(draw, rng):
    real = draw.real
    size = 2 * draw.integer(4, 8) + 1
    scales = [(1, 1), (1, 0.01), (0.01, 1), (0, 1), (1, 0), (0, 0)]
    clips = [(0.0, FLT_MAX), (real(0.02, 0.3), real(0.4, 0.9)), (real(1.2, 2), real(3, 9)), (2.0, 0.5)]
    rows = []
    for (w_scale, g_scale), offset, wd, trust, (lr_min, lr_max) in itertools.product(
        scales, (0.0, real(0.1, 0.9)), (0.0, real(0.01, 0.3)), (1.0, real(0.05, 0.6)), clips
    ):
        w = rng.normal(0, w_scale, size).astype(F32)
        g = rng.normal(0, g_scale, size).astype(F32)
        scalars = [np.array([value], F32) for value in (wd, trust, lr_max)]
        out = run_operator("Lars", [w, g] + scalars, offset=offset, lr_min=lr_min)
        rows.append(
            dict(w=w, g=g, offset=offset, wd=wd, trust=trust, lr_min=lr_min, lr_max=lr_max, out=out)
        )
    return {key: np.array([row[key] for row in rows], F32) for key in rows[0]}


def is_rounding_tie(kwargs, iteration):
    """True exactly on a restart of a growing cosine, where rounding picks the side."""
    prefix = "cosine_" if kwargs["policy"] == "compositeCosine" else ""
    growth = kwargs.get(prefix + "t_mult", 1.0)
    if growth == 1.0:
        return False
    elapsed = iteration - sum(v for k, v in kwargs.items() if k.endswith("warmup_num_iter"))
    if elapsed <= 0:
        return False
    restarts = math.log(1 + elapsed * (growth - 1) / kwargs[prefix + "period"], growth)
    return abs(restarts - round(restarts)) < 1e-6


def record_policy_table(draw):
    base = draw.real(0.001, 0.004)
    short = list(range(1, 41))
    long = sorted({draw.integer(1, 40000) for _ in range(40)})
    entries = []
    for label, unit, iterations in (("short", 1, short), ("long", 1000, long)):
        policies = draw_policies(draw, base, unit, horizon=40 * unit)
        growth = draw.real(1.3, 2.5)
        variants = dict(
            policies,
            alter_active_first=dict(policies["alter"], active_first=True),
            cosine_t_mult=dict(policies["cosine"], t_mult=growth),
            compositeCosine_t_mult=dict(policies["compositeCosine"], cosine_t_mult=growth),
        )
        entries += [("%s_%s" % (name, label), kwargs, iterations) for name, kwargs in variants.items()]

    # Only the arguments that have no usable default.
    few = draw.integer(3, 9)
    millions = sorted({draw.integer(1, 26000000) for _ in range(40)})
    for name, arguments, iterations in (
        ("alter", dict(active_period=few, inactive_period=2), short),
        ("gate", dict(num_iter=few), short),
        ("linearWarmup", dict(num_iter=few), short),
        ("constantWarmup", dict(num_iter=few), short),
        ("pieceWarmup", dict(n1=few, n2=2 * few), short),
        ("hill", dict(num_iter=few, gamma=0.5, power=1.0), short),
        ("cyclical", dict(stepsize=few), short),
        ("cosine", {}, list(range(1, 160, 4)) + [50, 100]),
        ("constantThenLinearWarmup", {}, millions),
        ("compositeCyclical", {}, millions),
        ("compositeCosine", {}, [1, 15000000] + list(range(19999990, 20000160, 5))),
    ):
        entries.append((name + "_defaults", dict(policy=name, **arguments), sorted(iterations)))

    table = []
    for name, kwargs, iterations in entries:
        iterations = [t for t in iterations if not is_rounding_tie(kwargs, t)]
        rates = [
            run_operator("LearningRate", [np.array([t], np.int64)], base_lr=base, **kwargs)
            for t in iterations
        ]
        rates = [float("%.9g" % rate) for rate in rates]
        table.append(dict(name=name, base_lr=base, kwargs=kwargs, t=iterations, lr=rates))
    return table


# ---------------------------------------------------------------- output


def write_json(path, header, key, rows):
    """Ordinary JSON, laid out with one row per line."""
    fields = ["%s: %s" % (json.dumps(k), json.dumps(v)) for k, v in header.items()]
    body = ",\n".join(json.dumps(row, allow_nan=False) for row in rows)
    fields.append("%s: [\n%s\n]" % (json.dumps(key), body))
    path.write_text("{\n%s\n}\n" % ",\n".join(fields))


def parse_shapes(text):
    shapes = [tuple(int(size) for size in item.split("x")) for item in text.split(",")]
    if [len(shape) for shape in shapes] != [2, 1, 2, 2, 3] or shapes[2][1] != 1:
        raise argparse.ArgumentTypeError("expected five shapes in the pattern " + DEFAULT_SHAPES)
    return dict(zip(SHAPE_ROLES, shapes))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10, choices=range(8, 13))
    parser.add_argument(
        "--shapes", type=parse_shapes, default=DEFAULT_SHAPES, help=", ".join(SHAPE_ROLES)
    )
    args = parser.parse_args()

    workspace.GlobalInit(["caffe2", "--caffe2_log_level=2"])
    logging.disable(logging.WARNING)
    (args.out / "cases").mkdir(parents=True, exist_ok=True)
    draw = Draw(args.seed)

    index = []
    for case in draw_cases(draw, args.steps):
        shape = args.shapes[case.pop("role")]
        rng = data_rng(args.seed, case["name"])
        param, gradients = draw_inputs(rng, shape, args.steps, case["sparse"], **case.pop("data"))
        file = "cases/%s.npz" % case["name"]
        np.savez_compressed(args.out / file, **run_trajectory(case, param, gradients))
        index.append(dict(case, shape=shape, steps=args.steps, file=file))

    header = dict(
        source="Caffe2 CPU operators, torch " + torch.__version__.split("+")[0],
        seed=args.seed,
        shapes=",".join("x".join(map(str, shape)) for shape in args.shapes.values()),
    )
    write_json(args.out / "cases.json", header, "cases", index)
    lars_table = record_lars_table(draw, data_rng(args.seed, "lars"))
    np.savez_compressed(args.out / "lars_op.npz", **lars_table)
    policy_table = record_policy_table(draw)
    write_json(args.out / "lr_policies.json", header, "policies", policy_table)
    print(
        "%d trajectories, %d LARS rows, %d policy configurations"
        % (len(index), len(lars_table["out"]), len(policy_table))
    )


if __name__ == "__main__":
    main()
