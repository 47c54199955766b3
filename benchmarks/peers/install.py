"""Installs each peer into a virtual environment under `PEERS_DIR`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.jobs import JobError

# The Python that each needs, and its packages.
PEERS = {
    "torch": ("3.11", ["torch==2.13.0", "numpy==2.4.6", "fbgemm-gpu-cpu==1.8.0"]),
    "tf": ("3.11", ["tensorflow-cpu==2.22.0", "numpy==2.4.6"]),
    "mx": ("3.10", ["mxnet==1.9.1", "numpy==1.23.5", "scipy==1.11.4"]),
}


def ensure(peer):
    """The path of that peer's interpreter."""
    root = Path(os.environ.get("PEERS_DIR", "~/.cache/shardwell-peers")).expanduser().resolve()
    version, packages = PEERS[peer]
    python, receipt = root / peer / "bin/python", root / peer / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != packages:
        print(f"installing {' '.join(packages)} into {root / peer}", file=sys.stderr)
        try:
            subprocess.run([_find_python(version), "-m", "venv", root / peer], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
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
