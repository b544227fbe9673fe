"""Element-wise functions of an int32 sum, as the sums at which the code changes."""

from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.accumulators import accumulator_at
from onnxq.backends.integer.functions import function_at
from onnxq.backends.integer.network import NotInteger, Operation, Wanted
from onnxq.backends.integer.source import Source, find_pieces
from onnxq.graph.builder import tensor_info
from onnxq.graph.interface import Array, Feed
from onnxq.runtime.session import Session

_MOST_ROWS = 2**14


def thresholded(source: Source, tensor: gs.Tensor, wanted: Wanted) -> Operation:
    """onnxruntime works out the function, so that each piece has the code that the model gives.

    Positions with the same step and the same constants share a row.
    """
    node = tensor.inputs[0]
    function = function_at(source, tensor, lambda t: accumulator_at(source, t) is not None)
    found = accumulator_at(source, function.argument)
    assert found is not None
    (sums, steps), argument = found, function.argument.name
    varying = {name: values for name, values in function.body.constants.items() if values.size > 1}
    settings = np.stack(np.broadcast_arrays(steps, *varying.values()), -1)
    distinct, rows = np.unique(settings.reshape(-1, len(varying) + 1), axis=0, return_inverse=True)
    if len(distinct) > _MOST_ROWS:
        raise NotInteger(node)
    dtype = source.seen[argument].dtype
    inputs = [tensor_info(argument, dtype), *(tensor_info(n, v.dtype) for n, v in varying.items())]
    session = Session(function.body.finish(inputs, [tensor.name]), threads=1, plain=True)

    def in_output_steps(step: float, constants: Feed, probes: Array) -> Array:
        with np.errstate(over="ignore"):
            real = (probes.astype(np.float32) * np.float32(step)).astype(dtype)
            feed = {argument: real.reshape(*[1] * (len(sums.shape) - 1), -1), **constants}
            values = session.run(feed)[tensor.name].reshape(-1) / np.float32(wanted.qparams.scale)
        return np.nan_to_num(values).astype(np.float64)

    pieces = []
    for step, *row in distinct:
        constants = {
            name: np.array([value], varying[name].dtype)
            for name, value in zip(varying, row, strict=True)
        }
        if (of_row := find_pieces(partial(in_output_steps, step, constants), wanted)) is None:
            raise NotInteger(node)
        pieces.append(of_row)
    arrays = {"rows": rows.reshape(settings.shape[:-1]).astype(np.int32), **_stacked(pieces)}
    return Operation("Thresholds", (sums,), sums.shape, wanted.qparams, {}, arrays, node.name)


def _stacked(pieces: list[tuple[Array, Array]]) -> dict[str, Array]:
    """Short rows are filled with pieces that repeat their last code. C has no empty arrays."""
    width = max(1, *(len(thresholds) for thresholds, _ in pieces))
    top = np.iinfo(np.int32).max
    return {
        "thresholds": np.stack(
            [np.pad(row, (0, width - len(row)), constant_values=top) for row, _ in pieces]
        ),
        "codes": np.stack([np.pad(row, (0, width + 1 - len(row)), "edge") for _, row in pieces]),
    }
