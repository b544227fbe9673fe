"""Data as people have it, turned into batches in exactly the form that a model takes."""

from onnxq.data.dataset import Batch, Dataset
from onnxq.data.feeds import FileOptions
from onnxq.data.preprocess import Preprocess
from onnxq.data.sources import DataSource, heeded_options, open_data

__all__ = [
    "Batch",
    "DataSource",
    "Dataset",
    "FileOptions",
    "Preprocess",
    "heeded_options",
    "open_data",
]
