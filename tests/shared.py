"""Material that lies beside the repository because its terms keep it out of it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def shared(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        reason = f"{path} is absent"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    return path
