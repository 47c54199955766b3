"""The generated click logs that the trainer's tests share."""

import pytest

from ps.train.data import write_click_log


@pytest.fixture(scope="package")
def logs(tmp_path_factory):
    """A folder with small generated train.csv, valid.csv and test.csv."""
    folder = tmp_path_factory.mktemp("logs")
    for seed, (name, rows) in enumerate({"train": 6401, "valid": 2000, "test": 2000}.items()):
        write_click_log(folder / f"{name}.csv", rows, seed=seed)
    return folder
