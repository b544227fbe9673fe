"""Data as people have it, turned into batches in exactly the form that a model takes."""

from onnxq.data.dataset import Batch, Dataset
from onnxq.data.preprocess import Preprocess
from onnxq.data.sources import DataSource, is_preprocessed, open_data

__all__ = ["Batch", "DataSource", "Dataset", "Preprocess", "is_preprocessed", "open_data"]
