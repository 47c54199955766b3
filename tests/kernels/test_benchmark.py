import subprocess
import sys

import pytest

from tests.kernels.backends import backend_for
from tests.shared import ROOT


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpu_benchmark_agrees_with_torch(device):
    backend_for(device)
    sizes = ["--rows=500", "--ids=100", "--dense=1000", "--steps=3", "--quick-bags"]
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", f"--device={device}", *sizes]
    works = [
        line.split(" | ")[0] for line in subprocess.check_output(command, text=True).split("\n| ")
    ]
    sparse = ["Sparse SGD", "Sparse Adagrad", "Sparse Adam"]
    tables = ["Sparse Adagrad, 26 tables", "Gather, 26 tables"]
    repeats = [f"{name}, repeats" for name in sparse]
    assert works[3:] == [*sparse, "Gather", *tables, *repeats, "Dense Adam", "Bags M", "Bags H"]
