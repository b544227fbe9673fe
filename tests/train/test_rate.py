from dataclasses import replace

import pytest

from onnxq.train.qat import with_rate
from tests.train.tasks import classifier, fixed_trainer, unlabelled


def test_a_given_rate_is_kept():
    trainer, course, _ = fixed_trainer(classifier(), unlabelled(16), lr=0.5, effort="fast")
    assert with_rate(trainer, course).lr == 0.5


def test_the_rate_follows_the_distance_left_and_the_batch_size():
    near, far = (
        fixed_trainer(classifier(), unlabelled(48), None, weight_bits=b)[:2] for b in (8, 2)
    )
    assert 0 < 5 * with_rate(*near).lr < with_rate(*far).lr
    trainer, course = far
    small, large = (with_rate(trainer, replace(course, batch_size=n)).lr for n in (4, 16))
    assert large == pytest.approx(2 * small)
