import numpy as np
import pytest
from scipy.stats import binomtest

from onnxq.errors import InputError
from onnxq.verify.fidelity import Fidelity
from onnxq.verify.limits import drop_of, paired_interval


@pytest.mark.parametrize(("flips", "count"), [(0, 50), (7, 200), (30, 30)])
def test_agreement_has_wilsons_interval(flips, count):
    drop = drop_of(
        Fidelity(
            count, (), agreement=100 - 100 * flips / count, decisions=count, sure_of_classes=True
        )
    )
    expected = binomtest(flips, count).proportion_ci(method="wilson")
    assert (drop.measure, drop.points) == ("agreement", pytest.approx(100 * flips / count))
    assert drop.interval == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-4)


@pytest.mark.parametrize("count", [200, 2000])
def test_the_paired_interval_holds_the_true_drop_95_times_in_100(count):
    draws = np.random.default_rng(0).multinomial(count, [0.04, 0.03, 0.93], 2000) / count
    intervals = [paired_interval(lost, gained, count) for lost, gained, _ in draws]
    assert 0.935 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.98


def top1(samples, decisions):
    counts = {"decisions": decisions, "lost": decisions // 50, "gained": decisions // 100}
    return drop_of(Fidelity(samples, (), agreement=95, float_top1=80, top1=79, **counts))


def test_few_samples_cannot_tell():
    assert top1(100, 100).points == pytest.approx(1)
    assert top1(100, 100).too_few_for(1)
    assert not top1(10_000, 10_000).too_few_for(1)


def test_the_pixels_of_one_image_count_once():
    assert top1(100, 100_000).interval == pytest.approx(top1(100, 100).interval)


def test_an_output_without_classes_has_no_drop():
    with pytest.raises(InputError, match="metric"):
        drop_of(Fidelity(10, ()))
