"""Reads users' click logs as batches of ids, numbers and labels."""

from ps.train.data.batch import Batch
from ps.train.data.dataset import Dataset
from ps.train.data.generate import write_click_log
from ps.train.data.options import ReadOptions
from ps.train.data.schema import Schema

__all__ = ["Batch", "Dataset", "ReadOptions", "Schema", "write_click_log"]
