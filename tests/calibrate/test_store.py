import numpy as np

from onnxq.calibrate.samples import Column, MemoryLimit
from tests.support import normal


def test_arrays_past_the_budget_come_back_from_disk_unchanged():
    column, arrays = Column(MemoryLimit(100)), [normal(4, 5, seed=seed).T for seed in range(4)]
    for batch, array in enumerate(arrays):
        column[batch] = array
    assert [column[batch] is array for batch, array in enumerate(arrays)] == [True] + [False] * 3
    for batch in (2, 0, 3, 1):
        np.testing.assert_array_equal(column[batch], arrays[batch])


def test_a_dropped_column_frees_its_share():
    memory = MemoryLimit(100)
    column = Column(memory)
    column[0] = normal(20)
    assert not memory.take(80)
    del column
    assert memory.take(80)
