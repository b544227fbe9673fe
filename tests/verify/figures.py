"""Figures for tests that judge them, made without running a model."""

import numpy as np

from onnxq.verify.fidelity import fidelity_of
from onnxq.verify.figures import Measurement
from onnxq.verify.metrics import METRICS, Compared, Predictions


def measurements(**values):
    """Each is named as in the JSON: `top1=70, float_top1=71`."""
    figures = (metric.figure for metric in METRICS)
    return tuple(
        Measurement(figure, values[figure.name], values.get(f"float_{figure.name}"))
        for figure in figures
        if values.get(figure.name) is not None
    )


def classified(float_top, top, labels=None, samples=None):
    """The fidelity of two models that give these class numbers."""
    samples, outputs = samples or len(top), ({"y": np.array(float_top)}, {"y": np.array(top)})
    rows = Predictions(samples, *(output["y"] for output in outputs), None, labels)
    return fidelity_of([Compared(samples, *outputs, labels, rows)], {})


def with_top1(float_top1, top1, rows, samples=None):
    """Of five classes, with the errors of the better model among those of the worse."""
    labels = np.arange(rows) % 5
    tops = ((labels + (np.arange(rows) >= share * rows / 100)) % 5 for share in (float_top1, top1))
    return classified(*tops, labels, samples)
