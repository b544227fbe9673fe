"""Gradients of a loss at a model's output, to seed the backward pass with.

Each is the gradient of the loss summed over samples. Classes lie along `axis`.
"""

import numpy as np
from scipy.special import softmax

from onnxq.errors import InputError
from onnxq.graph.interface import Array
from onnxq.graph.outputs import LEAST_PROBABILITY, OutputKind


def cross_entropy_gradient(
    values: Array, labels: Array, kind: OutputKind = OutputKind.LOGITS, axis: int = -1
) -> Array:
    """The gradient of −log p[label], where p is the output itself or its softmax."""
    chosen = _one_hot(labels, values.shape, axis)
    if kind is OutputKind.PROBABILITIES:
        return (-chosen / np.maximum(values, LEAST_PROBABILITY)).astype(np.float32)
    return (softmax(values, axis=axis) - chosen).astype(np.float32)


def mse_gradient(values: Array, targets: Array) -> Array:
    """The gradient of each sample's mean squared error."""
    if targets.size != values.size or targets.shape[:1] != values.shape[:1]:
        raise InputError(
            f"The targets have shape {targets.shape}, but the output has {values.shape}."
        )
    errors = values - targets.reshape(values.shape)
    return (2 * errors / np.prod(values.shape[1:])).astype(np.float32)


def fisher_probe(
    values: Array, kind: OutputKind, rng: np.random.Generator, axis: int = -1
) -> Array:
    """A random vector v with mean zero whose covariance is the output's Fisher matrix.

    For a small change d of the output, the mean of (v·d)² is then twice the KL divergence. For
    an output of no known kind it is the squared length of d.
    """
    signs = rng.choice(np.array([-1, 1], np.float32), values.shape)
    if kind is OutputKind.OTHER:
        return signs
    if kind is OutputKind.PROBABILITIES:  # diag(1/p)
        return (signs / np.sqrt(np.maximum(values, LEAST_PROBABILITY))).astype(np.float32)
    p = softmax(values, axis=axis)  # diag(p) − p·pᵀ
    spread = np.sqrt(p) * signs
    return (spread - p * spread.sum(axis=axis, keepdims=True)).astype(np.float32)


def _one_hot(labels: Array, shape: tuple[int, ...], axis: int) -> Array:
    classes, per_class = shape[axis], list(shape)
    per_class[axis] = 1
    if labels.size != np.prod(per_class):
        raise InputError(
            f"Labels of shape {labels.shape} do not fit an output of shape {shape}. "
            "Give one class number for each row."
        )
    if not np.isin(labels, np.arange(classes)).all():
        raise InputError(f"Labels must be whole numbers from 0 to {classes - 1}.")
    chosen = np.zeros(shape, np.float32)
    np.put_along_axis(chosen, labels.reshape(per_class).astype(np.int64), 1, axis)
    return chosen
