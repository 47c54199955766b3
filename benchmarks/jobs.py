"""Runs a function in a fresh process, inside a network namespace that has only loopback.

TensorFlow listens on every interface whatever it is told, and a fresh namespace frees fixed ports.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
# Keeps freed memory in glibc's heap and turns on huge pages, without which the peers are slower.
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432"
    ":glibc.malloc.trim_threshold=2147483648:glibc.malloc.top_pad=67108864"
}
_ROOT = Path(__file__).resolve().parent.parent
_LONGEST_SECONDS = 900
_SET_UP = """
ip link set lo up
[ -z "${CONGESTION:-}" ] || echo "$CONGESTION" >/proc/sys/net/ipv4/tcp_congestion_control
exec "$@"
"""


class JobError(Exception):
    pass


def run(target, arguments, *, python=sys.executable, environment=TUNED_ALLOCATOR):
    """What `target`, a "module:function", returns. Arguments and result are JSON data."""
    inherited = {k: v for k, v in os.environ.items() if not _is_foreign(k)}
    unshare = ["unshare", "--net"] + (["--map-root-user"] if os.geteuid() else [])
    isolated = [*unshare, "sh", "-ec", _SET_UP, "sh"]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        result = Path(folder, "result")
        job = subprocess.Popen(
            [*isolated, *_command(python, target, arguments), result],
            env=inherited | ONE_THREAD | environment,
            cwd=_ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_LONGEST_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # its helpers too
            job.wait()
        if not result.exists():
            log.seek(0)
            raise JobError(f"{target} ended with status {job.returncode}:\n{log.read()[-4000:]}")
        return json.loads(result.read_text())


def start_helper(target, arguments, **environment):
    """From within a job: another process, which ends with the job."""
    command = [*_command(sys.executable, target, arguments), os.devnull]
    subprocess.Popen(command, env=os.environ | environment)


def _is_foreign(name):
    return name.lower().endswith("_proxy") or name.startswith(("SHARDWELL_", "GLIBC_TUNABLES"))


def _command(python, target, arguments):
    return [python, "-m", "benchmarks.jobs", target, json.dumps(arguments)]


def _main(target, arguments, result):
    module, function = target.split(":")
    value = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    Path(result).write_text(json.dumps(value))
    os._exit(0)  # the peers' clients would wait for their servers to leave first


if __name__ == "__main__":
    _main(*sys.argv[1:])
