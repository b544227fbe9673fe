import numpy as np
import pytest

from onnxq.train.curvature import Curvature
from tests.support import normal, text_model
from tests.train.tasks import qat_trainer


@pytest.fixture(scope="module")
def curvature():
    model = text_model(
        "g (float[N,2] x) => (float[N,4] y) { [only] y = Gemm(x, w) }", w=normal(2, 4)
    )
    return Curvature.of(qat_trainer(model, {"x": normal(32, 2)})[0].layers["only"].form, 4)


def after(curvature, gradients):
    state = curvature.start()
    for count, gradient in enumerate(gradients, 1):
        state["count"] = np.array(count)
        state |= curvature.added(state, np.float32([gradient]))
    return state


def test_a_step_counts_by_its_number_whatever_its_size(curvature):
    state = after(curvature, [[[3e30, 4e30]], [[0, 0]], [[0, -1e-30]]])
    ((_, moments),) = curvature.at(state, 1).blocks
    assert moments.dtype == np.float32
    np.testing.assert_allclose(moments[0], [[0.36, 0.48], [0.48, 0.64 + 3]], rtol=1e-5)


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_the_noise_share_is_what_a_second_column_cannot_take_up(curvature, correlation):
    """One column keeps its error, and the other 1 − correlation² of it."""
    gradient = np.linalg.cholesky([[1, correlation], [correlation, 1]]).T
    share = curvature.noise_share(after(curvature, [gradient] * 100))
    assert share == pytest.approx(1 - correlation**2 / 2, abs=0.01)
