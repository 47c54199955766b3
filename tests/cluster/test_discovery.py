"""What `ray_address="auto"` finds."""

import psutil
import pytest

from ps.cluster.discovery import find_head
from ps.errors import InvalidError, LaunchError


@pytest.fixture
def raylets(monkeypatch, tmp_path):
    """The machine's processes are those whose head and folder a test adds to this list."""
    found = []

    def processes(_):
        for head, folder in found:
            process = psutil.Process()
            flags = ["raylet", f"--temp_dir={folder}", f"--gcs-address={head}"]
            process.info = {"name": "raylet", "cmdline": flags}
            yield process

    monkeypatch.setattr(psutil, "process_iter", processes)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    return found


def test_a_private_ray_is_passed_over(raylets):
    raylets.append(("127.0.0.1:1", "/tmp/shardwell-0123456789"))
    with pytest.raises(LaunchError, match="finds no Ray node"):
        find_head()
    raylets += [("127.0.0.1:2", "/tmp/shardwell-ray-1000")] * 2
    assert find_head() == "127.0.0.1:2"


def test_of_several_rays_only_the_last_started_is_chosen(raylets, tmp_path):
    raylets += [("127.0.0.1:1", "/tmp/ray"), ("127.0.0.1:2", "/tmp/ray")]
    note = tmp_path / "ray/ray_current_cluster"
    note.parent.mkdir()
    note.write_text("127.0.0.1:3")  # This is the address of a Ray that is gone.
    with pytest.raises(LaunchError, match=r"several Rays .*127\.0\.0\.1:1 and 127\.0\.0\.1:2"):
        find_head()
    note.write_text("127.0.0.1:2")
    assert find_head() == "127.0.0.1:2"


def test_ray_s_variable_comes_first_and_must_name_a_head(raylets, monkeypatch):
    raylets.append(("127.0.0.1:1", "/tmp/ray"))
    for value, head in [("127.0.0.1:2", "127.0.0.1:2"), ("auto", "127.0.0.1:1")]:
        monkeypatch.setenv("RAY_ADDRESS", value)
        assert find_head() == head
    monkeypatch.setenv("RAY_ADDRESS", "local")  # With this, Ray would start a head of its own.
    with pytest.raises(InvalidError, match="RAY_ADDRESS"):
        find_head()
