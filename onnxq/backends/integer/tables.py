"""Element-wise functions of one tensor of codes, as tables with an entry for each code."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.functions import function_at
from onnxq.backends.integer.network import NotInteger, Operation, Wanted
from onnxq.backends.integer.source import Source
from onnxq.graph.builder import tensor_info
from onnxq.graph.interface import Array
from onnxq.numerics.qparams import QParams
from onnxq.runtime.session import Session


def tabulated(source: Source, tensor: gs.Tensor, wanted: Wanted) -> Operation:
    """onnxruntime fills the table, so that each entry is the code that the model gives."""
    operation, values = _table(source, tensor)
    with np.errstate(over="ignore"):
        table = np.clip(wanted.qparams.quantize(values), wanted.low, wanted.high)
    return replace(operation, qparams=wanted.qparams, arrays={"table": table})


def finely_tabulated(source: Source, tensor: gs.Tensor, bits: int) -> tuple[Operation, QParams]:
    """For a function that the model does not round: entries within ±2^bits, and their step."""
    operation, values = _table(source, tensor)
    if (largest := np.abs(values).max()) == np.finfo(values.dtype).max:  # it was infinite
        raise NotInteger(tensor.inputs[0])
    # A power of two keeps exact the values that the function passes on unchanged.
    step = 2.0 ** (int(np.frexp(largest)[1]) - bits)
    table = np.rint(values.astype(np.float64) / step).astype(np.int32)
    return replace(operation, arrays={"table": table}), QParams(step)


def _table(source: Source, tensor: gs.Tensor) -> tuple[Operation, Array]:
    """A Table without its entries, and the real value of each.

    Where the function's constants differ along one axis, each index there has its own row.
    """
    function = function_at(source, tensor, lambda given: given.name in source.codes)
    node, name, body = tensor.inputs[0], function.argument.name, function.body
    codes, shape = source.codes[name], source.shape(tensor)
    spread = np.broadcast_shapes((1,) * len(shape), *(c.shape for c in body.constants.values()))
    axes = [axis for axis, size in enumerate(spread) if size > 1]
    if len(axes) > 1:
        raise NotInteger(node)
    every = (np.arange(256) + np.iinfo(codes.dtype).min).astype(codes.dtype)
    probe = np.add.outer(every, np.zeros(spread, codes.dtype))
    program = body.finish([tensor_info(name, codes.dtype)], [tensor.name])
    values = Session(program, threads=1, plain=True).run({name: probe})[tensor.name]
    attributes = {"axis": axes[0]} if axes else {}
    operation = Operation("Table", (codes,), shape, None, attributes, node=node.name)
    return operation, np.nan_to_num(values).reshape(256, -1).T.squeeze()
