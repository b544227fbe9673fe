import numpy as np
import pytest

import onnxq
from onnxq.fit import layers
from tests.support import normal, text_model

POOLED = """f = Cast<to=1>(attention_mask) m = Unsqueeze(f, last) {kept}
    s = Mul(h, k) y = ReduceSum<keepdims=0>(s, tokens)"""
ENDINGS = {
    "masked": (POOLED.format(kept="k = Identity(m)"), "N, 48", False),
    "a mask whose ones are the padding": (POOLED.format(kept="k = Sub(one, m)"), "N, 48", True),
    "a result for each token": ("y = Identity(h)", "N, 12, 48", True),
}


@pytest.mark.parametrize("ending, shape, fits_padding", ENDINGS.values(), ids=ENDINGS)
def test_layers_are_fitted_on_padding_only_where_it_counts(
    monkeypatch, ending, shape, fits_padding
):
    model = text_model(
        f"""g (float[N, 12, 32] x, int64[N, 12] attention_mask) => (float[{shape}] y) {{
            h = MatMul(x, w) {ending} }}""",
        w=normal(32, 48),
        last=[-1],
        tokens=[1],
        one=1.0,
    )
    mask = np.tile(np.int64(np.arange(12) < 5), (8, 1))
    patches, fit_rows = [], layers.fit_rows

    def counted(rows, bias, bits, rules, samples, *rest):
        patches.append(samples.inputs.shape[1])
        return fit_rows(rows, bias, bits, rules, samples, *rest)

    monkeypatch.setattr(layers, "fit_rows", counted)
    onnxq.quantize(model, {"x": normal(8, 12, 32), "attention_mask": mask}, all_integer=True)
    assert patches == [8 * (12 if fits_padding else 5)]
