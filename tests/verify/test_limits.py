import numpy as np
import pytest
from scipy.stats import binomtest

from onnxq.errors import InputError
from onnxq.verify.fidelity import Fidelity, OutputScore
from onnxq.verify.figures import paired_interval
from onnxq.verify.limits import Limits, drop_of
from tests.verify.figures import classified, measurements, with_top1

OUTPUTS = (OutputScore("a", 30.0, None), OutputScore("b", 12.0, None))
FOUND = Fidelity(1000, OUTPUTS, measurements(agreement=97.0, float_top1=98.0, top1=97.1))


def messages(limits, found=FOUND):
    return [miss.message for miss in limits.missed_by(found)]


def test_limits_that_are_just_met_are_met():
    assert messages(Limits(max_drop=0.9, min_sqnr=12, min_agreement=97)) == []


def test_each_missed_limit_is_named_with_its_figure():
    assert messages(Limits(max_drop=0.8, min_sqnr=20, min_agreement=97.5)) == [
        "The output 'b' has an SQNR of 12.0 dB, under the limit of 20 dB.",
        "Top-1 agreement is 97.00%, under the limit of 97.5%.",
        "Top-1 fell by 0.90 points, over the limit of 0.8.",
    ]


def test_a_metric_drops_in_its_own_units():
    found = Fidelity(10, OUTPUTS, measurements(float_metric=0.5, metric=0.47))
    assert messages(Limits(max_drop=0.03), found) == []
    assert messages(Limits(max_drop=0.02), found) == [
        "Your metric fell by 0.03, over the limit of 0.02."
    ]


@pytest.mark.parametrize("name", ["max_drop", "min_sqnr", "min_agreement"])
def test_a_limit_that_cannot_be_measured_is_an_error(name):
    with pytest.raises(InputError, match=name.replace("_", "-")):
        Limits(**{name: 0}).missed_by(Fidelity(1, (OutputScore("a", None, 100.0),)))


@pytest.mark.parametrize(("flips", "count"), [(0, 50), (7, 200), (30, 30)])
def test_agreement_has_wilsons_interval(flips, count):
    drop = drop_of(classified([0] * count, [1] * flips + [0] * (count - flips)))
    expected = binomtest(flips, count).proportion_ci(method="wilson")
    assert (drop.measure, drop.points) == ("agreement", pytest.approx(100 * flips / count))
    assert drop.interval == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-4)


@pytest.mark.parametrize("count", [200, 2000])
def test_the_paired_interval_holds_the_true_drop_95_times_in_100(count):
    draws = np.random.default_rng(0).multinomial(count, [0.04, 0.03, 0.93], 2000) / count
    intervals = [paired_interval(lost, gained, count) for lost, gained, _ in draws]
    assert 0.935 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.98


def top1(samples, rows):
    return drop_of(with_top1(80, 77, rows, samples))


def test_few_samples_cannot_tell():
    assert top1(100, 100).points == pytest.approx(3)
    assert top1(100, 100).too_few_for(1)
    assert not top1(10_000, 10_000).too_few_for(1)


def test_the_pixels_of_one_image_count_once():
    assert top1(100, 100_000).interval == pytest.approx(top1(100, 100).interval)


def test_an_output_without_classes_has_no_drop():
    with pytest.raises(InputError, match="metric"):
        drop_of(Fidelity(10, ()))
