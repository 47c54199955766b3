"""Paths, local folders, and the documents in them."""

import errno
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ps.errors import InvalidError, StorageError
from ps.storage.fs.documents import read_document, write_document
from ps.storage.fs.opener import open_folder
from ps.storage.fs.paths import resolve


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/out").symlink_to(tmp_path)
    (tmp_path / "root/in").symlink_to(tmp_path / "root/a")
    return str(tmp_path / "root")


def test_paths_go_below_the_root(root):
    for path in ("a/b", "./a//b/", "c/../a/b", "in/b", f"{root}/a/b", f"file://{root}/a/b"):
        assert resolve(path, root) == f"{root}/a/b"
    assert resolve("a/../b", "memory://bucket/root/") == "memory://bucket/root/b"


@pytest.mark.parametrize(
    "path",
    [
        "..",
        "a/../../b",
        "out/b",
        "{root}2",
        "{root}/..",
        "file://{root}/..",
        "memory://a",
        "",
        "\0",
    ],
)
def test_no_path_leaves_a_local_root(root, path):
    with pytest.raises(InvalidError):
        resolve(path.format(root=root), root)


@pytest.mark.parametrize(
    "path",
    [
        "../b",
        "%2e%2e/b",
        "/b/root/a",
        "memory://b/root2",
        "memory://b/root/../a",
        "memory://b/root/a::file",
        "memory://b/root/a::memory://c",
        "simplecache::memory://b/root/a",
    ],
)
def test_no_path_leaves_a_url_root(path):
    with pytest.raises(InvalidError, match="outside the checkpoint root memory://b/root"):
        resolve(path, "memory://b/root")


@given(st.lists(st.sampled_from(["..", ".", "", "a", "in", "out", "root", "~"]), max_size=6))
def test_a_path_is_accepted_exactly_when_the_system_would_stay_in_the_root(root, parts):
    path = "/".join([".", *parts])
    real = os.path.realpath(f"{root}/{path}")
    if os.path.commonpath([real, root]) == root:
        assert resolve(path, root) == real
    else:
        with pytest.raises(InvalidError):
            resolve(path, root)


def test_without_a_root_any_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve("../a", None) == str(tmp_path.parent / "a")
    assert resolve("memory://a/b/", None) == "memory://a/b"


def test_an_unknown_scheme_is_bad_input():
    with pytest.raises(InvalidError, match="nosuch://a"):
        open_folder("nosuch://a")


def test_a_failure_names_the_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=f"cannot write {tmp_path}/file/a: Not a directory"):
        open_folder(str(tmp_path / "file")).write("a", [b"x"])


def test_nothing_is_written_through_a_link_and_a_pipe_does_not_hang(tmp_path):
    (tmp_path / "target").write_text("precious")
    (tmp_path / "a.json.tmp").symlink_to(tmp_path / "target")
    os.mkfifo(tmp_path / "pipe.json")
    with pytest.raises(StorageError):
        write_document(open_folder(str(tmp_path)), "a.json", "test", {})
    assert (tmp_path / "target").read_text() == "precious"
    with pytest.raises(StorageError, match=r"pipe\.json"):
        read_document(open_folder(str(tmp_path)), "pipe.json", "test")


def test_folders_need_not_support_fsync_but_files_must(tmp_path, monkeypatch):
    def unsupported(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", unsupported)
    folder = open_folder(str(tmp_path / "new"))
    folder.write("a", [b"x"])
    folder.sync()
    with pytest.raises(StorageError, match="new/a: Invalid argument"):
        folder.sync(["a"])


def test_short_writes_are_continued(tmp_path, monkeypatch):
    def short(descriptor, parts, offset):
        return os.pwrite(descriptor, b"".join(parts)[:3], offset)

    monkeypatch.setattr(os, "pwritev", short)
    open_folder(str(tmp_path)).write("a", [b"ab", b"", np.full(5, 99, np.uint8), b"defg"])
    assert (tmp_path / "a").read_bytes() == b"abcccccdefg"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), JSON, max_size=4))
def test_a_document_comes_back_and_only_as_its_own_kind(tmp_path, data):
    folder = open_folder(str(tmp_path / "new/folder"))
    assert read_document(folder, "absent.json", "test") is None
    write_document(folder, "a.json", "test", data)
    assert folder.names() == ["a.json"]
    assert read_document(folder, "a.json", "test") == data
    with pytest.raises(StorageError, match="not a Shardwell other file"):
        read_document(folder, "a.json", "other")


@pytest.mark.parametrize("size", [(128 << 10) - 1, 128 << 10, (3 << 20) + 5])
def test_files_that_bypass_the_cache_keep_their_exact_bytes(tmp_path, size):
    folder, data = open_folder(str(tmp_path)), np.random.default_rng(0).bytes(size)
    (tmp_path / "chunk").write_bytes(bytes(4 << 20))  # A longer file is being recycled.
    folder.write("chunk", [data[:7], b"", np.frombuffer(data[7:], np.uint8)])
    assert (tmp_path / "chunk").read_bytes() == folder.read("chunk") == data
