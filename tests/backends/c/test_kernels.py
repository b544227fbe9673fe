"""The generated C against the integer reference, on networks that no quantizer would write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.backends.c.memory import ALIGNMENT, Arena, Buffer, View
from onnxq.backends.c.parameters import pack
from onnxq.backends.integer import reference
from onnxq.errors import InputError
from tests.backends.c.random_networks import LAYERS, OTHERS, RandomNetwork
from tests.backends.c.toolchains import SANITIZERS, needs_cc, needs_cortex_m, on_cortex_m, on_host


def larger_layers(network):
    """Shapes that need several tiles, long inner loops, and each kind of tile."""
    wide = network.residual(network.same(network.input(1, 16, 19, 22)))
    deep = network.conv(network.input(1, 104, 3, 5), 6, dilations=[1, 2])
    spread = network.same(network.input(1, 32, 9, 9), 5, 32)
    thin = network.conv(network.input(1, 1, 40, 37), 4, kernel=[5, 4], strides=[1, 1])
    return [wide, deep, spread, thin, *(network.gemm(network.input(1, 70)) for _ in range(4))]


@needs_cc
@pytest.mark.parametrize("seed", range(3))
def test_every_op_equals_the_reference_under_sanitizers(seed, tmp_path):
    network = RandomNetwork(seed)
    network.write(tmp_path, network.chains(2 * LAYERS + OTHERS) + larger_layers(network))
    assert on_host(tmp_path, *SANITIZERS).returncode == 0


def test_the_random_networks_hold_every_op():
    network = RandomNetwork(0)
    network.chains(2 * LAYERS + OTHERS)
    assert {o.op for o in network.values} == {"Input", *reference._SUMS, *reference._MOVES}


@needs_cortex_m
@pytest.mark.parametrize(
    ("cpu", "level"), [("m4", "-Os"), ("m7", "-Ofast"), ("m3", "-O2"), ("m0", "-Os")]
)
def test_layers_equal_the_reference_on_a_cortex_m(cpu, level, tmp_path):
    network = RandomNetwork(list((cpu + level).encode()))
    others = network.rng.choice(OTHERS, 5, replace=False).tolist()
    network.write(tmp_path, network.chains(LAYERS + others) + larger_layers(network))
    assert on_cortex_m(tmp_path, tmp_path, cpu, level).wrong == 0


@needs_cc
def test_rescaling_is_exact_at_the_extremes(tmp_path):
    network, results = RandomNetwork(0), []
    powers = np.int64(1) << np.arange(32)
    edges = np.unique([[p, -p, p - 1, 1 - p, 3 * p, -3 * p, 5 * p, -5 * p] for p in powers])
    table = np.resize(edges.clip(-(2**31), 2**31 - 1), 256).astype(np.int32)
    for multipliers, shifts in [
        ([1, 3, 511, 513], [12, 33, 40, 62]),  # with ties
        ([515, 2047], [13, 33, 34]),  # with none
        ([2**31 - 1], [33, 55, 62]),
        ([0, 1, 3, 2**31 - 1], [0, 1, 2, 31, 32, 62]),  # of any size
    ]:
        grid = np.int32(np.meshgrid(multipliers, shifts))[..., None]
        x = network.input(len(shifts), len(multipliers), 512)
        sums = network.added("Table", (x,), x.shape, None, table=table)
        rescaled = network.summed("Rescale", (sums,), sums.shape)
        rescaled.arrays.update(multipliers=grid[0], shifts=grid[1])
        results.append(network.kept(rescaled))
    network.write(tmp_path, results)
    code = (tmp_path / "model.c").read_text()
    assert all(f"clamp(rescale{kind}(" in code for kind in ("", "_with_ties", "_any"))
    assert on_host(tmp_path, *SANITIZERS).returncode == 0


def test_each_channel_takes_only_its_own_bits():
    rows = np.int8([[-2, 1] * 32, [-128, 0] * 32, [4, 0] * 32, [-4, 3] * 32])
    packed = pack(rows)
    assert packed["bits"].tolist() == [2, 8, 4, 3]
    assert packed["weights"].nbytes == 64 * (2 + 8 + 4 + 3) // 8 + 32
    with pytest.raises(InputError, match="weights of 17 bits"):
        pack(np.int32([[2**15, 0]]))


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9), st.integers(1, 4)), max_size=20))
def test_buffers_that_live_together_do_not_overlap(tensors):
    lifetimes = {Buffer(size): range(first, first + steps) for size, first, steps in tensors}
    used = np.zeros((13, Arena(lifetimes).size), int)
    for buffer, steps in lifetimes.items():
        assert buffer.offset % ALIGNMENT == 0 and buffer.end <= used.shape[1]
        used[steps, buffer.offset : buffer.end] += 1
    assert used.max(initial=0) <= 1


@given(st.permutations(range(4)), st.permutations([1, 2, 2, 3, 6]), st.integers(1, 5))
def test_a_view_is_reshaped_as_in_numpy(perm, sizes, rank):
    shape = (*sizes[: rank - 1], int(np.prod(sizes[rank - 1 :])))
    places = np.arange(72, dtype=np.int8).reshape(2, 6, 1, 6)
    view = View.of(places.dtype, places.shape).transposed(perm).reshaped(shape)
    expected = places.transpose(perm).reshape(shape)
    assert (view is not None) == np.shares_memory(expected, places)
    if view:
        assert np.array_equal(np.tensordot(view.strides, np.indices(shape), 1), expected)
