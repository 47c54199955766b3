"""Tokens, and the files in which they are published."""

import os
import socket
import subprocess
import sys

import pytest

from ps.errors import LaunchError
from ps.transport.security import tokens


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "ROOT", tmp_path)
    tokens.publish("127.0.0.1:7400", "secret")
    return next(tmp_path.iterdir())


def test_tokens_are_long_and_fresh():
    assert len({tokens.check_token(tokens.new_token()) for _ in range(9)}) == 9
    assert len(tokens.new_token()) == 64


def test_each_address_has_one_private_file(folder):
    tokens.publish("[0:0::1]:7400", "six")
    tokens.publish("LocalHost:7400", "newer")
    assert tokens.find_token("127.0.0.1:7400") == "newer"
    assert tokens.find_token("[::1]:7400") == "six"
    assert tokens.find_token("127.0.0.1:7401") is None
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [
        0o700,
        0o600,
        0o600,
    ]
    for _ in range(2):
        tokens.withdraw("localhost:7400")
    assert tokens.find_token("127.0.0.1:7400") is None


@pytest.mark.parametrize("fault", ["open", "link", "stranger's"])
def test_an_unsafe_folder_is_neither_read_nor_written(folder, fault, caplog):
    if fault == "open":
        folder.chmod(0o755)
    elif fault == "link":
        folder.symlink_to(folder.rename(folder.with_name("real")))
    elif os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    assert tokens.find_token("127.0.0.1:7400") is None and str(folder) in caplog.text
    with pytest.raises(LaunchError, match="remove it"):
        tokens.publish("127.0.0.1:7400", "other")


def test_a_file_that_others_can_read_is_ignored(folder):
    next(folder.iterdir()).chmod(0o644)
    assert tokens.find_token("127.0.0.1:7400") is None


def test_a_process_with_another_home_finds_the_token(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        tokens.publish(address, "secret")
        code = (
            f"from ps.transport.security.tokens import find_token; print(find_token({address!r}))"
        )
        environment = os.environ | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        try:
            found = subprocess.check_output([sys.executable, "-c", code], env=environment)
        finally:
            tokens.withdraw(address)
    assert found == b"secret\n"
