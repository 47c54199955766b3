"""Times the CUDA backend beside PyTorch's own GPU updates and the card's copy bandwidth.

    python -m benchmarks.gpu

It needs CuPy, a CUDA build of PyTorch and no cluster. Both sides start from ids and gradients in
host memory and return rows there, as a shard does, and must end with the same weights.
Ours makes the calls that a shard makes once it has checked a request and looked up its ids.
`--device cpu` runs the same comparison with the CPU backend.
"""

import argparse
import statistics
import sys
import time

import numpy as np
import torch

from benchmarks.bag_workload import SHAPES, Bags
from ps.errors import DeviceError
from ps.kernels import grouping
from ps.kernels.backend import Groups, Update
from ps.kernels.devices import open_backend
from ps.optim import Adagrad, Adam, Sgd

RATE = 0.01
# This is wide enough that the order in which duplicates are added cannot flip the sign of a step.
EPSILON = 1e-3
TABLES = 26


class Pair:
    """Our backend and PyTorch, each with the same tables under the same rule.

    The ids of a call have a row for each table, and its values are laid end to end.
    """

    def __init__(self, backend, device, shape, ours, theirs, tables=1):
        self.backend, self.device, self.shape, self.ours = backend, device, shape, ours
        columns = {"w": shape[1], **ours.state(shape[1], False)}
        self.rows = [backend.rows(columns) for _ in range(tables)]
        for rows in self.rows:
            rows.resize(shape[0])
            for column in columns:
                rows.write(column, slice(0, shape[0]), 0.0)
        self.weights = [torch.zeros(shape, device=device) for _ in range(tables)]
        self.theirs = theirs(self.weights)

    def updates(self, t, sparse=True):
        return [Update(rows, self.ours.step(t, sparse=sparse, ndim=2)) for rows in self.rows]

    def our_push(self, t, ids, values, merged):
        if ids is None:
            self.backend.update_all(*self.updates(t, sparse=False), values.ravel())
        else:
            if not merged:
                slots, values = self.backend.dedup(*ids, values, False)
                ids = slots[None]
            counts = np.full(len(ids), ids.shape[1])
            self.backend.update(self.updates(t), counts, ids.ravel(), values.ravel())
        self.backend.diverged()

    def upload(self, ids, values, merged):
        gradient = torch.from_numpy(values).to(self.device)
        if ids is None:
            self.weights[0].grad = gradient
            return
        indices = torch.from_numpy(ids).to(self.device)
        for weights, *own in zip(
            self.weights, indices.split(1), gradient.chunk(len(ids)), strict=True
        ):
            weights.grad = torch.sparse_coo_tensor(
                *own, self.shape, check_invariants=False, is_coalesced=merged
            )

    def our_pull(self, ids, out):
        counts = np.full(len(ids), ids.shape[1])
        self.backend.gather(self.rows, counts, ids.ravel(), out.ravel())

    def their_pull(self, ids, out):
        indices = torch.from_numpy(ids).to(self.device)
        found = [own.index_select(0, at) for own, at in zip(self.weights, indices, strict=True)]
        torch.from_numpy(out).copy_(torch.cat(found) if len(found) > 1 else found[0])

    def our_pool(self, ids, out):
        """Pools a bag for each row of `ids`, and returns what a shard keeps for the push."""
        slots, places = grouping.distinct(ids.ravel())
        bags = Groups(np.arange(0, ids.size + 1, ids.shape[1]), places)
        self.backend.pool(*self.rows, bags._replace(members=slots.take(places)), out[:0], out)
        return slots, bags

    def their_bags(self, ids, gradient):
        """Pools and updates, from tensors that are on the device to a tensor that stays there."""
        (weights,) = self.weights
        weights.grad = None
        pooled = torch.nn.functional.embedding_bag(ids, weights, mode="sum", sparse=True)
        pooled.backward(gradient)
        self.theirs.step()
        return pooled.detach()

    def check(self, ids):
        listed = np.arange(self.shape[0])[None] if ids is None else ids
        for rows, weights, slots in zip(self.rows, self.weights, listed, strict=True):
            expected = weights[torch.from_numpy(slots).to(self.device)].numpy(force=True)
            np.testing.assert_allclose(rows.read("w", slots), expected, rtol=1e-3, atol=1e-3)


def milliseconds(device, function, *arguments):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function(*arguments)
    wait()
    return (time.perf_counter() - start) * 1e3


def compare(pair, batches, values, merged=True):
    """Returns the median step of ours, PyTorch's, and PyTorch's less its copies, once warm."""
    times = []
    for t, ids in enumerate(batches, 1):
        ours = milliseconds(pair.device, pair.our_push, t, ids, values, merged)
        upload = milliseconds(pair.device, pair.upload, ids, values, merged)
        step = milliseconds(pair.device, pair.theirs.step)
        times.append((ours, upload + step, step))
    pair.check(batches[-1])
    return medians(times)


def compare_pulls(pair, batches):
    """Returns the median gather of ours and PyTorch's. Each fills memory that is not new."""
    outs = np.zeros((2, batches[0].size, pair.shape[1]), np.float32)
    pulls = list(zip((pair.our_pull, pair.their_pull), outs, strict=True))
    times = [[milliseconds(pair.device, pull, ids, out) for pull, out in pulls] for ids in batches]
    np.testing.assert_allclose(*outs, rtol=1e-3, atol=1e-3)
    return medians(times)


def medians(times):
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def compare_bags(pairs, work, steps):
    """As `compare`, for a step through every table of a workload of bags."""
    backend, device, times = pairs[0].backend, pairs[0].device, []
    gradients = [np.ascontiguousarray(each) for each in work.gradient.swapaxes(0, 1)]
    pooled = {side: np.zeros_like(gradients) for side in ("ours", "theirs")}
    found = []
    for pair in pairs:
        pair.weights[0].requires_grad_()

    def our_step(t, batch):
        kept = list(map(Pair.our_pool, pairs, batch, pooled["ours"]))
        by_slot = [grouping.transposed(bags, len(slots)) for slots, bags in kept]
        for pair, (slots, _), *sums in zip(pairs, kept, gradients, by_slot, strict=True):
            backend.update_groups(*pair.updates(t), slots, *sums)
        backend.diverged()

    def upload(inputs):
        inputs[:] = [[torch.from_numpy(array).to(device) for array in own] for own in inputs]

    def their_step(inputs):
        found[:] = [pair.their_bags(*own) for pair, own in zip(pairs, inputs, strict=True)]

    def download():
        for rows, out in zip(found, pooled["theirs"], strict=True):
            torch.from_numpy(out).copy_(rows)

    for t in range(1, steps + 2):
        batch = [ids[t % len(ids)] for ids in work.ids]
        inputs = list(zip(batch, gradients, strict=True))
        ours = milliseconds(device, our_step, t, batch)
        copies = milliseconds(device, upload, inputs)
        step = milliseconds(device, their_step, inputs)
        copies += milliseconds(device, download)
        times.append((ours, copies + step, step))
    np.testing.assert_allclose(pooled["ours"], pooled["theirs"], rtol=1e-3, atol=1e-3)
    for pair, ids in zip(pairs, batch, strict=True):
        pair.check(ids.reshape(1, -1))
    return medians(times)


def distinct_ids(rng, tables, rows, count):
    """Returns ids as a worker sends them, but sorted, so that PyTorch need not coalesce them."""
    return np.sort([rng.choice(rows, count, replace=False) for _ in range(tables)])


def copy_rates(device, size):
    """Returns the GB/s of copies within the device, into it and out of it."""
    host = torch.ones(size, pin_memory=device == "cuda")
    first, second = (torch.ones(size, device=device) for _ in range(2))
    copies = {"on the device": (first, second), "to it": (first, host), "from it": (host, first)}
    return {
        name: 4e-6 * size / statistics.median(milliseconds(device, a.copy_, b) for _ in range(9))
        for name, (a, b) in copies.items()
    }


def report(work, moved, ours, theirs, resident=None):
    alone = "" if resident is None else f"{resident:.3f}"
    rate = moved / ours / 1e6
    print(f"| {work} | {ours:.3f} | {theirs:.3f} | {alone} | {theirs / ours:.2f} | {rate:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    sizes = {"rows": 2_000_000, "dim": 64, "ids": 26_624, "dense": 4_000_000, "steps": 50}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--quick-bags", action="store_true", help="M and H at a tiny size")
    options = parser.parse_args()
    device, shape = options.device, (options.rows, options.dim)
    try:
        backend = open_backend(device)
    except DeviceError as error:
        sys.exit(str(error))
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch cannot use the GPU; install a CUDA build of it")

    rng = np.random.default_rng(0)
    ranks = (rng.zipf(1.05, (options.steps + 1, options.ids)) - 1) % options.rows
    repeating = list(rng.permutation(options.rows)[ranks[:, None]])
    values = rng.standard_normal((options.ids, options.dim), np.float32)
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    for name, rate in copy_rates(device, 16 * options.dense).items():
        print(f"Copy {name}: {rate:.1f} GB/s")
    print("\n| Work | Ours, ms | PyTorch, ms | less its copies | Speed-up | Our payload, GB/s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")

    adam = Adam(RATE, epsilon=EPSILON)
    sparse = {
        "SGD": (Sgd(RATE), lambda p: torch.optim.SGD(p, RATE)),
        "Adagrad": (
            Adagrad(RATE, epsilon=EPSILON),
            lambda p: torch.optim.Adagrad(p, RATE, eps=EPSILON),
        ),
        "Adam": (adam, lambda p: torch.optim.SparseAdam(p, RATE, eps=EPSILON)),
    }
    for tables, names in [(1, sparse), (TABLES, ["Adagrad"])]:
        rows, count = options.rows // tables, options.ids // tables
        batches = [distinct_ids(rng, tables, rows, count) for _ in repeating]
        own, suffix = values[: tables * count], f", {tables} tables" if tables > 1 else ""
        for name in names:
            pair = Pair(backend, device, (rows, options.dim), *sparse[name], tables)
            report(f"Sparse {name}{suffix}", own.nbytes, *compare(pair, batches, own))
        report(f"Gather{suffix}", own.nbytes, *compare_pulls(pair, batches))
    for name, rules in sparse.items():
        pair = Pair(backend, device, shape, *rules)
        report(f"Sparse {name}, repeats", values.nbytes, *compare(pair, repeating, values, False))

    dense = rng.standard_normal((options.dense, 1), np.float32)
    pair = Pair(
        backend,
        device,
        dense.shape,
        adam,
        lambda p: torch.optim.Adam(p, RATE, eps=EPSILON, fused=True),
    )
    report("Dense Adam", dense.nbytes, *compare(pair, [None] * len(repeating), dense))

    for name in SHAPES:
        work = Bags.generate(name, options.quick_bags)
        shape = work.rows, work.gradient.shape[2]
        pairs = [Pair(backend, device, shape, *sparse["Adagrad"]) for _ in work.ids]
        moved = 2 * (work.gradient.nbytes + work.flat_ids(0).nbytes)
        report(f"Bags {name}", moved, *compare_bags(pairs, work, options.steps))


if __name__ == "__main__":
    main()
