"""A cached kernel is never used once anything that was compiled into it has changed."""

import importlib
import sys
from pathlib import Path

import pytest

from ps import layout
from ps.kernels import jit
from ps.kernels.fingerprint import fingerprint
from ps.kernels.index import admission, loops

SOURCES = {
    "__init__": "",
    "constants": "NAMED = 1\nATTRIBUTE = (10,)",
    "deep": "def plain(x):\n    return x + 100",
    "helpers": """
from ps.kernels.jit import inline
from scratch_kernels import constants, deep
_deep = inline(deep.plain)
@inline
def helper(x):
    return _deep(x) + constants.ATTRIBUTE[0]
""",
    "top": """
from ps.kernels.jit import I64, kernel
from scratch_kernels.constants import NAMED
from scratch_kernels.helpers import helper
@kernel(I64(I64))
def run(x):
    return helper(x) + NAMED
""",
}


def test_an_edit_in_any_file_reaches_a_cached_kernel(tmp_path, monkeypatch):
    package = tmp_path / "scratch_kernels"
    package.mkdir()
    for name, source in SOURCES.items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(name="top", old="", new=""):
        """Return the kernel's result after an edit, and whether it came from the cache."""
        if old:
            (package / f"{name}.py").write_text(
                (package / f"{name}.py").read_text().replace(old, new)
            )
        run = importlib.import_module("scratch_kernels.top").run
        for module in [each for each in sys.modules if each.startswith("scratch_kernels")]:
            del sys.modules[module]
        return run(0), bool(run.stats.cache_hits)

    assert load() == (111, False)
    assert load() == (111, True)
    assert load("constants", "NAMED = 1", "NAMED = 2") == (112, False)
    assert load("constants", "(10,)", "(20,)") == (122, False)
    assert load("deep", "100", "200") == (222, False)


@pytest.mark.parametrize(
    "name",
    ["layout.py", "kernels/hashing.py", "kernels/jit.py", "kernels/unsafe/pointers.py"],
)
def test_our_kernels_depend_on_the_files_of_their_helpers(monkeypatch, name):
    kernels = loops.find.py_func, admission.screen.py_func
    before = [fingerprint(each, jit.kernel) for each in kernels]
    edited, read = Path(layout.__file__).parent / name, Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == edited))
    assert not {fingerprint(each, jit.kernel) for each in kernels} & set(before)
