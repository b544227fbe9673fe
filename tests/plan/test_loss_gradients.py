import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax

from onnxq.calibrate.outputs import fisher_probe
from onnxq.errors import InputError
from onnxq.graph.outputs import OutputKind
from onnxq.plan.sensitivity import label_gradient
from tests.support import normal

LOGITS = normal(3, 4, std=2)
P = softmax(LOGITS, axis=1)
LABELS = np.array([2, 0, 3])


def cross_entropy_gradient(values, labels, kind=OutputKind.LOGITS):
    return label_gradient("cross-entropy", values, labels, kind)


def mse_gradient(values, targets):
    return label_gradient("mse", values, targets, OutputKind.OTHER)


def differences(loss, values):
    flat = values.ravel().astype(np.float64)
    return approx_fprime(flat, lambda v: loss(v.reshape(values.shape))).reshape(values.shape)


def test_cross_entropy_of_logits():
    expected = differences(lambda z: -log_softmax(z, axis=1)[range(3), LABELS].sum(), LOGITS)
    np.testing.assert_allclose(cross_entropy_gradient(LOGITS, LABELS), expected, atol=1e-5)
    across = cross_entropy_gradient(LOGITS.T[None], LABELS[None])
    np.testing.assert_allclose(across[0].T, expected, atol=1e-5)


def test_cross_entropy_of_probabilities():
    expected = differences(lambda p: -np.log(p[range(3), LABELS]).sum(), P)
    found = cross_entropy_gradient(P, LABELS, OutputKind.PROBABILITIES)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_mse():
    expected = differences(lambda v: np.mean((v - P) ** 2, axis=1).sum(), LOGITS)
    np.testing.assert_allclose(mse_gradient(LOGITS, P), expected, atol=1e-5)
    with pytest.raises(InputError, match="targets have shape"):
        mse_gradient(LOGITS, P.T)


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 4], [0, -2, 2], [0, 1, 0.5]])
def test_bad_labels_are_refused(labels):
    with pytest.raises(InputError, match=r"Labels|targets"):
        cross_entropy_gradient(LOGITS, np.array(labels))


@pytest.mark.parametrize("kind", list(OutputKind))
def test_probe_measures_the_divergence_of_a_small_change(kind):
    logits = LOGITS[0].astype(np.float64)
    moved = logits + 1e-3 * normal(4)
    p, q = softmax(logits), softmax(moved)
    values, change = (p, q - p) if kind is OutputKind.PROBABILITIES else (logits, moved - logits)
    expected = change @ change if kind is OutputKind.OTHER else 2 * p @ np.log(p / q)
    probes = fisher_probe(np.tile(values, (20000, 1)), kind, np.random.default_rng(0))
    assert np.mean((probes @ change) ** 2) == pytest.approx(expected, rel=0.03)


def test_probe_is_finite_where_a_class_is_impossible():
    rng = np.random.default_rng(0)
    assert np.isfinite(fisher_probe(np.array([[0, -np.inf]]), OutputKind.LOGITS, rng)).all()
    assert np.isfinite(fisher_probe(np.array([[1.0, 0]]), OutputKind.PROBABILITIES, rng)).all()
