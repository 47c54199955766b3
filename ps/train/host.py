"""Prepares a worker's process for its host, and checks that the host has what the run needs."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ps.errors import DeviceError, Error, NotFoundError
from ps.train.options import WorkerConfig


@contextmanager
def naming_host(rank: int) -> Iterator[None]:
    """Adds to an error where it has happened."""
    try:
        yield
    except Error as error:
        raise type(error)(f"worker {rank} on {socket.gethostname()}: {error}") from None


def prepare_host(config: WorkerConfig) -> str:
    """Returns the device that this worker computes on."""
    _check_files(config)
    with suppress(OSError):  # Only a user's class could need it, and that would say so.
        os.chdir(config.working_directory)
    sys.path += [path for path in config.import_paths if path not in sys.path]
    rank, workers = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    # The workers share half of the cores. The number of threads changes how sums round, so it must
    # not depend on the number of shards.
    torch.set_num_threads(min(4, max(1, len(os.sched_getaffinity(0)) // (2 * workers))))
    if not (gpus := config.parallelism.gpus_per_worker):
        return "cpu"
    if (found := torch.cuda.device_count()) < workers * gpus:
        raise DeviceError(
            f"--gpus-per-worker {gpus} needs {workers * gpus} on this host, and PyTorch "
            f"{torch.__version__} sees {found}"
        )
    torch.cuda.set_device(rank * gpus)
    return f"cuda:{rank * gpus}"


def _check_files(config: WorkerConfig) -> None:
    for file in (file for data in config.datasets.values() for file in data.files):
        problem = "has other content there"
        try:
            with open(file.path, "rb") as stored:
                has_size = os.fstat(stored.fileno()).st_size == file.size
            if has_size and file.fingerprint() == config.fingerprints[file.path]:
                continue
        except OSError as error:
            problem = f"cannot be read there ({error.strerror})"
        raise NotFoundError(f"{file.path} {problem}: every host needs the same files at one path")
    if config.shared_file and not os.path.exists(config.shared_file):
        folder = os.path.dirname(config.shared_file)
        raise NotFoundError(
            f"it does not see {folder}: --out must be a folder that all hosts share"
        )
