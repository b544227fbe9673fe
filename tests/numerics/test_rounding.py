from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from onnxq.numerics import gptq, layer_fit
from onnxq.numerics.gptq import (
    Hessian,
    round_correcting,
)
from onnxq.numerics.layer_fit import LayerSamples, LossHessian, fit_rows, group_means, trusted_mean
from onnxq.numerics.qparams import ScaleForm
from onnxq.numerics.weights import WeightRules, choose_weight_qparams
from tests.support import normal


def widths(rows, bits):
    return np.full((*rows.shape[:2], 1), bits, np.uint8)


def correlated(groups, samples, columns, seed=0):
    mixing = normal(groups, columns, columns) * np.geomspace(1, 0.05, columns, dtype="f")[:, None]
    return normal(groups, samples, columns, seed=seed) @ mixing


def test_the_scale_comes_from_the_largest_magnitude_or_the_largest_pair():
    rows = np.float32([[[1.27, -1, 0.2, 0.1], [1, 1, 0, 0], [0, 1, 1, 0]]])
    qparams = choose_weight_qparams(
        rows, widths(rows, 8), WeightRules(ScaleForm("float"), pairs=True)
    )
    assert qparams.scales.ravel() == pytest.approx([0.01, 2 / 127.99, 1 / 127])


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from(["fixed", "pow2"]), st.booleans())
def test_final_values_keep_their_width_and_the_pair_rule(seed, columns, scales, correcting):
    rows = np.abs(normal(2, 3, columns, seed=seed))
    bits = np.uint8([8, 8, 3])[None, :, None].repeat(2, 0)
    samples = LayerSamples(correlated(2, 64, columns), None, np.arange(64))
    rules, bias = WeightRules(ScaleForm(scales), pairs=True), np.zeros((2, 3, 1), np.float32)
    quantized = fit_rows(rows, bias, bits, rules, samples, correcting=correcting)[0]
    assert (quantized == np.rint(quantized)).all()
    assert abs(quantized).max() <= 127
    assert -4 <= quantized[:, 2].min() <= quantized[:, 2].max() <= 3
    assert abs(quantized[..., :-1:2] + quantized[..., 1::2]).max(initial=0) <= 128


def test_rounding_equals_the_textbook_update_with_explicit_inverses():
    rows, inputs = normal(1, 4, 150), correlated(1, 600, 150)
    qparams = choose_weight_qparams(rows, widths(rows, 4), WeightRules(ScaleForm()))
    hessian = Hessian.of(inputs, 600)
    factor = hessian.factor[0].astype(np.float64)
    moments, left = factor @ factor.T, (rows / qparams.scales)[0][:, hessian.order].astype(float)
    for j in range(150):
        inverse = np.linalg.inv(moments[j:, j:])
        rounded = np.clip(np.rint(left[:, j]), -8, 7)
        left[:, j:] -= np.outer(left[:, j] - rounded, inverse[0] / inverse[0, 0])
    quantized = round_correcting(rows, qparams, hessian)[0][:, hessian.order]
    assert np.mean(quantized == np.rint(left)) > 0.99


def test_further_sweeps_end_where_no_single_value_can_do_better():
    rows, hessian = normal(2, 4, 70), Hessian.of(correlated(2, 600, 70), 600)
    qparams = choose_weight_qparams(rows, widths(rows, 2), WeightRules(ScaleForm()))

    def loss(quantized):
        error = (quantized * qparams.scales - rows).astype(np.float64)[..., hessian.order]
        return np.square(error @ hessian.factor).sum(-1)

    first = quantized = round_correcting(rows, qparams, hessian)
    for _ in range(20):
        quantized = round_correcting(rows, qparams, hessian, quantized)
    assert loss(quantized).sum() < loss(first).sum()
    for move in [*np.eye(70), *-np.eye(70)]:
        assert (loss(np.clip(quantized + move, -2, 1)) > loss(quantized) - 1e-4).all()


@pytest.mark.parametrize("groups", [1, 3])
def test_the_fit_beats_nearest_rounding_on_unseen_inputs(groups):
    rows, bias = normal(groups, 8, 32), normal(groups, 8, 1)
    seen, unseen = (correlated(groups, 2000, 32, seed) + 1 for seed in (1, 2))

    def error(correcting):
        # The quantized inputs are too small and offset, as after a layer that was clipped.
        samples = LayerSamples(0.9 * seen + 0.2, seen @ rows.mT + bias.mT, np.arange(2000))
        quantized, qparams, corrected = fit_rows(
            rows, bias, widths(rows, 4), WeightRules(ScaleForm()), samples, 0, correcting
        )
        got = (0.9 * unseen + 0.2) @ (quantized * qparams.scales).mT + corrected.mT
        return got - (unseen @ rows.mT + bias.mT)

    assert np.square(error(True)).mean() < 0.4 * np.square(error(False)).mean()
    assert abs(error(False).mean(1)).max() < 0.15 * error(False).std()


def test_a_mean_is_kept_only_where_it_is_more_than_chance():
    values, starts = normal(1, 16, 200), np.arange(16)
    assert (
        np.square(trusted_mean(*group_means(values, starts))).sum()
        < 0.2 * np.square(values.mean(1)).sum()
    )
    assert trusted_mean(*group_means(values + 10, starts)) == pytest.approx(
        values.mean(1, keepdims=True) + 10, rel=0.01
    )
    assert not trusted_mean(*group_means(values, starts[:1])).any()


def test_narrow_weights_take_every_nth_value_of_their_channel():
    rows = normal(1, 4, 64)
    bits = np.broadcast_to(np.where(np.arange(64) % 8, 3, 8).astype(np.uint8), rows.shape)
    qparams = choose_weight_qparams(rows, bits, WeightRules(ScaleForm(), pairs=True))
    narrow = (qparams.nearest(rows) / qparams.strides)[bits == 3]
    assert set(narrow) <= set(range(-4, 4))
    assert len(set(narrow)) >= 7


def test_weights_move_to_the_damped_least_squares_answer():
    rows, inputs, outputs = normal(1, 3, 40), correlated(1, 500, 40), normal(1, 500, 3, seed=1)
    hessian, seen = Hessian.of(inputs, 500), inputs[0].astype(float)
    damped = seen.T @ seen / 500 + np.diag(hessian.damping.ravel())
    step = np.linalg.solve(damped, seen.T @ (outputs[0] - seen @ rows[0].T) / 500).T
    moved = layer_fit._towards_outputs(rows, inputs, outputs, hessian, 500)
    assert moved[0] == pytest.approx(rows[0] + 0.7 * 500 / 540 * step, abs=2e-3)


@pytest.mark.parametrize(("groups", "channels"), [(1, 6), (2, 6), (1, 30)])
def test_a_wide_layer_still_makes_up_for_earlier_error(groups, channels, monkeypatch):
    monkeypatch.setattr(
        gptq, "TUNING", replace(gptq.TUNING, hessian_columns=12, coarse_hessian_columns=12)
    )
    rows, bias = normal(groups, channels, 36), np.zeros((groups, channels, 1), np.float32)
    seen, unseen = normal(groups, 4000, 36, seed=1), normal(groups, 500, 36, seed=2)
    samples = LayerSamples(0.8 * seen, seen @ rows.mT, np.arange(4000), taps=3)
    quantized, qparams, _ = fit_rows(rows, bias, widths(rows, 8), WeightRules(ScaleForm()), samples)
    wanted, got = unseen @ rows.mT, 0.8 * unseen @ (quantized * qparams.scales).mT
    # The inputs lost 0.2 of their size, and the weights make up for 0.7 of that.
    assert np.std(got - wanted) / np.std(wanted) == pytest.approx(0.06, abs=0.01)


@given(st.integers(1, 9), st.integers(1, 700))
def test_hessian_blocks_hold_each_column_once_and_split_no_pair(taps, channels):
    columns = np.arange(taps * channels)
    blocks = [block.of(columns) for block in gptq.column_blocks(len(columns), taps, 768, True)]
    assert np.array_equal(np.sort(np.concatenate(blocks)), columns)
    for block in blocks:
        assert len(block) <= gptq.TUNING.hessian_columns
        assert not (block[::2] % 2).any()
        assert np.array_equal(block[1::2], block[:-1:2] + 1)


def test_rows_are_bounded_as_by_constrained_least_squares(monkeypatch):
    monkeypatch.setattr(gptq, "TUNING", replace(gptq.TUNING, bounding_steps=400))
    rows, hessian = normal(1, 3, 20), Hessian.of(correlated(1, 400, 20), 400)
    qparams = WeightRules(ScaleForm("float")).qparams(np.float32([[[0.3]]]), widths(rows, 3))
    moved = gptq._within_bounds(rows, qparams, [(gptq.Block(1, slice(None)), hessian)])
    root = np.linalg.cholesky(hessian.apply(np.eye(20, dtype="f")[None])[0].astype(float)).T
    for row, got in zip(rows[0], moved[0], strict=True):
        best = lsq_linear(root, root @ row, (-4.25 * 0.3, 3.25 * 0.3), tol=1e-12).x
        np.testing.assert_allclose(got, best, atol=0.01)
    assert np.abs(moved - rows.clip(-4.25 * 0.3, 3.25 * 0.3)).max() > 0.1


@given(st.integers(0, 99), st.integers(1, 2), st.sampled_from([1, 2]))
def test_no_channel_loses_by_the_trial_of_several_scales(seed, groups, tied):
    rows, inputs = normal(groups, 4, 12, seed=seed), correlated(groups, 200, 12)
    rules, hessian = WeightRules(ScaleForm("float"), tied=tied), Hessian.of(inputs, 200)
    qparams = choose_weight_qparams(rows, widths(rows, 3), rules)

    def errors(function):
        quantized, own = function(rows, qparams, [(gptq.Block(1, slice(None)), hessian)], rules, 0)
        assert -4 <= quantized.min() <= quantized.max() <= 3
        assert not np.ptp(own.scales.reshape(-1, tied), axis=1).any()
        change = quantized * own.scales - rows
        return np.vecdot(hessian.apply(change), change).reshape(-1, tied).sum(1)

    assert (errors(gptq.round_rows_best) <= errors(gptq.round_rows) * 1.0001).all()


def test_a_trusted_loss_decides_which_errors_are_kept_small():
    rows, (inputs, directions) = normal(1, 16, 40), (normal(1, 4000, 40), normal(40, 5, seed=1))
    loss = LossHessian([(gptq.Block(1, slice(None)), (directions @ directions.T)[None])], 0.95)
    rules, bias = WeightRules(ScaleForm()), np.zeros((1, 16, 1), np.float32)

    def error(known):
        samples = LayerSamples(inputs.copy(), None, np.arange(4000), loss=known)
        quantized, qparams, _ = fit_rows(rows, bias, widths(rows, 3), rules, samples)
        return np.square((quantized * qparams.scales - rows) @ directions).sum()

    assert error(loss) < 0.3 * error(None)
