"""Installs each peer into a virtual environment under `PEERS_DIR`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.jobs import JobError

_TORCH = ["torch==2.13.0", "numpy==2.4.6", "fbgemm-gpu-cpu==1.8.0"]
# TorchRec would bring FBGEMM's CUDA build, so it comes without its needs, which are named here.
_TORCHREC = ["--no-deps", "torchrec==1.8.0", "torchmetrics==1.0.3", "tensordict==0.16.1"]
_TORCHREC_NEEDS = [
    "tqdm",
    "pyre-extensions",
    "iopath",
    "lightning-utilities",
    "cloudpickle",
    "orjson",
    "importlib_metadata",
    "pyvers",
    "packaging",
]
# The Python that each needs, and the arguments of each `pip install` in turn.
PEERS = {
    "torch": ("3.11", [_TORCH, _TORCHREC_NEEDS, _TORCHREC]),
    "tf": ("3.11", [["tensorflow-cpu==2.22.0", "numpy==2.4.6"]]),
    "redis": ("3.11", [["redis==8.2.1", "hiredis==3.5.0", "numpy==2.4.6"]]),
    "mx": ("3.10", [["mxnet==1.9.1", "numpy==1.23.5", "scipy==1.11.4"]]),
}


def ensure(peer):
    """The path of that peer's interpreter."""
    root = Path(os.environ.get("PEERS_DIR", "~/.cache/shardwell-peers")).expanduser().resolve()
    version, installs = PEERS[peer]
    packages = [word for words in installs for word in words if not word.startswith("-")]
    python, receipt = root / peer / "bin/python", root / peer / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != packages:
        print(f"installing {' '.join(packages)} into {root / peer}", file=sys.stderr)
        try:
            subprocess.run([_find_python(version), "-m", "venv", root / peer], check=True)
            for words in installs:
                subprocess.run([python, "-m", "pip", "install", "--quiet", *words], check=True)
        except subprocess.CalledProcessError as error:
            raise JobError(f"cannot install {peer}; leave it out with --systems") from error
        receipt.write_text("\n".join(packages))
    return str(python)


def _find_python(version):
    variable = "PYTHON" + version.replace(".", "")
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    candidates = [
        os.environ.get(variable),
        *sorted(pyenv.glob(f"versions/{version}.*/bin/python")),
        shutil.which(f"python{version}"),
    ]
    if found := next(filter(None, candidates), None):
        return found
    raise JobError(f"Python {version} is needed; give its path in {variable}")
