"""Times the CUDA backend beside PyTorch's own GPU updates and the card's copy bandwidth.

    python -m benchmarks.gpu

It needs CuPy, a CUDA build of PyTorch and no cluster. Both sides start from ids and gradients in
host memory and return rows there, as a shard does, and must end with the same weights.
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


class Pair:
    """Our backend and PyTorch, each with the same weights under the same rule."""

    def __init__(self, backend, device, shape, ours, theirs):
        self.backend, self.device, self.shape, self.ours = backend, device, shape, ours
        columns = {"w": shape[1], **ours.state(shape[1], False)}
        self.rows = backend.rows(columns)
        self.rows.resize(shape[0])
        for column in columns:
            self.rows.write(column, slice(0, shape[0]), 0.0)
        self.weights = torch.zeros(shape, device=device)
        self.theirs = theirs([self.weights])

    def our_push(self, t, ids, values):
        update = Update(self.rows, self.ours.step(t, sparse=ids is not None, ndim=2))
        if ids is None:
            self.backend.update_all(update, values.ravel())
            return
        slots, sums = self.backend.dedup(ids, values, False)
        self.backend.update([update], np.array([len(slots)]), slots, sums.ravel())

    def upload(self, ids, values):
        gradient = torch.from_numpy(values).to(self.device)
        if ids is not None:
            indices = torch.from_numpy(ids).to(self.device)[None]
            gradient = torch.sparse_coo_tensor(
                indices, gradient, self.shape, check_invariants=False
            )
        self.weights.grad = gradient

    def our_pull(self, ids):
        out = np.empty(len(ids) * self.shape[1], np.float32)
        self.backend.gather([self.rows], np.array([len(ids)]), ids, out)

    def their_pull(self, ids):
        self.weights[torch.from_numpy(ids).to(self.device)].cpu()

    def our_bags(self, t, ids, gradient):
        """Pools a bag for each row of `ids`, then applies the gradient of the pooled rows."""
        bags = Groups(np.arange(0, ids.size + 1, ids.shape[1]), ids.ravel())
        pooled = np.empty_like(gradient)
        self.backend.pool(self.rows, bags, pooled[:0], pooled)
        slots, places = grouping.distinct(bags.members)
        by_slot = grouping.transposed(bags._replace(members=places), len(slots))
        update = Update(self.rows, self.ours.step(t, sparse=True, ndim=2))
        self.backend.update_groups(update, slots, gradient, by_slot)
        return pooled

    def their_bags(self, ids, gradient):
        """As `our_bags`, from tensors that are on the device to a tensor that stays there."""
        self.weights.grad = None
        pooled = torch.nn.functional.embedding_bag(ids, self.weights, mode="sum", sparse=True)
        pooled.backward(gradient)
        self.theirs.step()
        return pooled.detach()

    def check(self, ids):
        slots = np.arange(self.shape[0]) if ids is None else ids
        expected = self.weights[torch.from_numpy(slots).to(self.device)].numpy(force=True)
        np.testing.assert_allclose(self.rows.read("w", slots), expected, rtol=1e-3, atol=1e-3)


def milliseconds(device, function, *arguments):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function(*arguments)
    wait()
    return (time.perf_counter() - start) * 1e3


def compare(pair, batches, values):
    """Returns the median step of ours, PyTorch's, and PyTorch's less its copies, once warm."""
    times = []
    for t, ids in enumerate(batches, 1):
        ours = milliseconds(pair.device, pair.our_push, t, ids, values)
        upload = milliseconds(pair.device, pair.upload, ids, values)
        step = milliseconds(pair.device, pair.theirs.step)
        times.append((ours, upload + step, step))
    pair.check(batches[-1])
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def compare_bags(pairs, work, steps):
    """As `compare`, for a step through every table of a workload of bags."""
    device, times, pooled = pairs[0].device, [], {}
    gradients = [np.ascontiguousarray(each) for each in work.gradient.swapaxes(0, 1)]
    for pair in pairs:
        pair.weights.requires_grad_()

    def our_step(t, inputs):
        pooled["ours"] = [pair.our_bags(t, *own) for pair, own in zip(pairs, inputs, strict=True)]

    def upload(inputs):
        inputs[:] = [[torch.from_numpy(array).to(device) for array in own] for own in inputs]

    def their_step(inputs):
        pooled["theirs"] = [pair.their_bags(*own) for pair, own in zip(pairs, inputs, strict=True)]

    def download():
        pooled["theirs"] = [rows.cpu().numpy() for rows in pooled["theirs"]]

    for t in range(1, steps + 2):
        batch = [ids[t % len(ids)] for ids in work.ids]
        inputs = list(zip(batch, gradients, strict=True))
        ours = milliseconds(device, our_step, t, inputs)
        copies = milliseconds(device, upload, inputs)
        step = milliseconds(device, their_step, inputs)
        copies += milliseconds(device, download)
        times.append((ours, copies + step, step))
    np.testing.assert_allclose(pooled["ours"], pooled["theirs"], rtol=1e-3, atol=1e-3)
    for pair, ids in zip(pairs, batch, strict=True):
        pair.check(ids.ravel())
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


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
    batches = list(rng.permutation(options.rows)[ranks])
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
    for name, rules in sparse.items():
        pair = Pair(backend, device, shape, *rules)
        report(f"Sparse {name}", values.nbytes, *compare(pair, batches, values))
    pulls = [
        statistics.median(milliseconds(device, pull, ids) for ids in batches)
        for pull in (pair.our_pull, pair.their_pull)
    ]
    report("Gather", values.nbytes, *pulls)

    dense = rng.standard_normal((options.dense, 1), np.float32)
    pair = Pair(
        backend,
        device,
        dense.shape,
        adam,
        lambda p: torch.optim.Adam(p, RATE, eps=EPSILON, fused=True),
    )
    report("Dense Adam", dense.nbytes, *compare(pair, [None] * len(batches), dense))

    for name in SHAPES:
        work = Bags.generate(name, options.quick_bags)
        shape = work.rows, work.gradient.shape[2]
        pairs = [Pair(backend, device, shape, *sparse["Adagrad"]) for _ in work.ids]
        moved = 2 * (work.gradient.nbytes + work.flat_ids(0).nbytes)
        report(f"Bags {name}", moved, *compare_bags(pairs, work, options.steps))


if __name__ == "__main__":
    main()
