"""Reading a model's own QuantizeLinear and DequantizeLinear nodes, into the forms of `trained`."""

from functools import cache

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.errors import InputError
from onnxq.graph.edit import (
    Editor,
    all_nodes,
    clamp_bounds,
    constant,
    node_pass,
    operand,
    producer,
    rank,
    readers,
    rewrite,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.ops import FAKE_QUANTIZE, STEP, Kernel, op_named, op_of
from onnxq.graph.program import model_graphs, model_nodes, op_name
from onnxq.graph.trained import Grid, note_scales
from onnxq.graph.validate import malformed
from onnxq.prepare.constants import fold_constants
from onnxq.prepare.regions import affine_of
from onnxq.prepare.shapes import infer_shapes
from onnxq.prepare.simplify import remove_no_ops

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_RANGES = {"uint8": (0, 255), "int8": (-128, 127), "uint4": (0, 15), "int4": (-8, 7)}
_WEIGHT_TYPES = {onnx.TensorProto.DataType.Value(name.upper()) for name in _RANGES}
_NO_GAIN = 2.0**-10  # any small factor does for a channel that is only its bias
_BIAS_ERROR = 0.01  # of the output's scale: the most that rounding such a layer's bias may cost
_REMEDY = "Give the float model that it was made from."


def check_improvable(model: onnx.ModelProto) -> None:
    """Refuse a model that is past the stage of QuantizeLinear and DequantizeLinear nodes."""
    found = [node.op_type for node in model_nodes(model) if op_named(op_name(node)).quantized]
    # Weights that only a Cast and a Mul restore leave no quantized op.
    stored = (tensor.data_type for graph in model_graphs(model) for tensor in graph.initializer)
    if model.producer_name == "onnxq" and (found or _WEIGHT_TYPES.intersection(stored)):
        raise InputError(f"The model is already quantized, by onnxq. {_REMEDY}")
    if fused := [op for op in found if op not in (_Q, _DQ)]:
        raise InputError(
            f"The model is already quantized: its {fused[0]} nodes work on integers. Give the "
            "float model that it was made from, or an export in the QDQ format."
        )


def read_quantizers(graph: gs.Graph) -> None:
    """The graph then computes the same in floats alone, and passes can fold what lies between."""
    if not (found := [node for node in all_nodes(graph) if op_of(node).quantized]):
        return
    for node in found:  # onnxruntime has both in its own domain too
        node.op, node.domain = node.op.rpartition(".")[2], None
    infer_shapes(graph)
    remove_no_ops(graph)
    fold_constants(graph, but=(_DQ,))
    for node in (node for node in all_nodes(graph) if op_of(node).quantized):
        _check_form(node)
    _read_weights(graph)
    _read_activations(graph)
    for _ in range(2):  # dropping a quantizer may bring a clamp next to another
        _take_in_clamps(graph)
        _merge_twins(graph)
        _drop_repeats(graph)
    infer_shapes(graph)


def _check_form(node: gs.Node) -> None:
    integers, scale = (node.outputs if node.op == _Q else node.inputs)[0], constant(node.inputs[1])
    kind = str(getattr(integers.dtype, "name", "an unknown type"))
    stored = _is_stored(node)
    if scale is None or variables(node.inputs[2:]):
        fault = "a scale that is worked out on every run"
    elif node.attrs.get("block_size"):
        fault = "a scale for each block of weights"
    elif not (kind in _RANGES or (stored and kind.endswith(("int16", "int32")))):
        fault = f"values of the type {kind}"
    elif not stored and scale.size > 1:
        fault = "a scale for each channel of an activation"
    elif not (np.isfinite(scale).all() and (stored or scale.item() > 0)):
        fault = "a scale that is not a positive number"
    elif not _fits_axis(node, scale.size) or _zero_point(node).size != scale.size:
        raise malformed(f"the scales or zero points of {node.name!r} do not fit its input")
    else:
        return
    raise InputError(
        f"The model is already quantized, in a form that onnxq cannot keep: the {node.op} "
        f"{node.name!r} has {fault}. {_REMEDY}"
    )


def _read_weights(graph: gs.Graph) -> None:
    scales: dict[tuple[str, int], Array] = {}
    for node in all_nodes(graph):
        for slot, tensor in enumerate(node.inputs):
            maker = producer(tensor)
            while maker is not None and (op_of(maker).kernel is Kernel.MOVES or maker.op == "Cast"):
                maker = producer(maker.inputs[0])
            if maker is not None and maker.op == _DQ:
                scales[node.name, slot] = maker.inputs[1].values
    _work_out_constants(graph)
    fold_constants(graph)
    for layer in find_layers(graph).values():
        if (key := (layer.node.name, layer.slot)) in scales:
            note_scales(layer, scales[key])


@node_pass(_Q, _DQ)
def _work_out_constants(editor: Editor, node: gs.Node) -> bool:
    """onnxruntime has folded each Q already, but for those to 4 bits."""
    if (values := constant(node.inputs[0])) is None:
        return False
    scale, zero = (_along_axis(node, own) for own in (node.inputs[1].values, _zero_point(node)))
    if node.op == _Q:
        result = np.clip(np.rint(values / scale) + zero, *_RANGES[node.outputs[0].dtype.name])
    else:
        result = (values.astype(np.int32) - zero).astype(np.float32) * scale
    editor.redirect(editor.detach(node), editor.constant(result))
    return True


def _is_stored(node: gs.Node) -> bool:
    maker = producer(node.inputs[0])
    return not variables((maker if maker and maker.op == _Q else node).inputs[:1])


def _fits_axis(node: gs.Node, count: int) -> bool:
    shape, axis = node.inputs[0].shape or (), node.attrs.get("axis", 1)
    return count == 1 or (-len(shape) <= axis < len(shape) and shape[axis] == count)


def _along_axis(node: gs.Node, vector: Array) -> Array:
    axes = len(node.inputs[0].shape)
    later = axes - 1 - node.attrs.get("axis", 1) % max(axes, 1)
    return vector.reshape((-1, *[1] * later) if vector.size > 1 else ())


def _zero_point(node: gs.Node) -> Array:
    given = constant(operand(node, 2))
    return np.zeros(node.inputs[1].shape, np.int32) if given is None else given.astype(np.int32)


def _read_activations(graph: gs.Graph) -> None:
    """Where integers have another source or another use, a real Q or DQ stays at that border."""

    def numbers(node: gs.Node) -> tuple[float, int]:
        return node.inputs[1].values.item(), _zero_point(node).item()

    @cache
    def floats(editor: Editor, _: int, name: str, scale: float, zero: int) -> gs.Tensor:
        """What a DQ would make of the tensor, in one scope."""
        tensor = tensors[name]
        maker = producer(tensor)
        if maker is not None and maker.op == _Q and numbers(maker) == (scale, zero):
            return maker.inputs[0]
        if maker is not None and _commutes(maker):
            source = floats(editor, id(editor.graph), maker.inputs[0].name, scale, zero)
            if not (bounds := clamp_bounds(maker)):
                return editor.add(maker.op, source, *maker.inputs[1:], **maker.attrs)
            grid = _whole_grid(tensor, scale, zero).clamped(*np.subtract(bounds, zero) * scale)
        else:
            given = np.array(scale, np.float32), np.array(zero, tensor.dtype)
            source, grid = editor.add(_DQ, tensor, *given), _whole_grid(tensor, scale, zero)
        return _rounded(editor, source, grid)

    def read(editor: Editor, node: gs.Node) -> bool:
        if node.op == _Q:
            grid = _whole_grid(node.outputs[0], *numbers(node))
            node.inputs[0] = _rounded(editor, node.inputs[0], grid)
        else:
            made = floats(editor, id(editor.graph), node.inputs[0].name, *numbers(node))
            editor.add("Identity", made, out=node.outputs[0])
        return True

    tensors = {tensor.name: tensor for node in all_nodes(graph) for tensor in node.inputs}
    rewrite(graph, read, (_Q, _DQ))
    remove_no_ops(graph)


def _whole_grid(integers: gs.Tensor, scale: float, zero: int) -> Grid:
    low, high = _RANGES[integers.dtype.name]
    return Grid(scale, low - zero, high - zero)


def _rounded(editor: Editor, source: gs.Tensor, grid: Grid) -> gs.Tensor:
    return editor.add(FAKE_QUANTIZE, source, *grid.bounds, **{STEP: grid.scale})


def _commutes(node: gs.Node) -> bool:
    """Whether it does the same before a DQ as after it. A Pad or a Resize may bring in values."""
    moves = op_of(node).kernel is Kernel.MOVES and node.op not in ("Pad", "Resize")
    return len(node.outputs) == 1 and (moves or clamp_bounds(node) is not None)


@node_pass(FAKE_QUANTIZE)
def _take_in_clamps(editor: Editor, node: gs.Node) -> bool:
    """A Relu, a Clip or an equal quantizer before a quantizer only narrows its range."""
    first = grid = Grid.of(node)
    source = node.inputs[0]
    while (maker := producer(source)) and (bounds := clamp_bounds(maker)):
        if maker.attrs.get(STEP, first.scale) != first.scale or bounds[0] > bounds[1]:
            break
        # Other readers need the clamp's result, and the quantizer can share its integers.
        if editor.sole_reader(source) is None:
            break
        grid, source = grid.clamped(*bounds), maker.inputs[0]
    changed = source is not node.inputs[0]
    node.inputs = [source, *map(editor.constant, grid.bounds)]
    return changed


@node_pass("BatchNormalization")
def norms_as_layers(editor: Editor, node: gs.Node) -> bool:
    """Between two quantizers it cannot be folded, but a depthwise Conv does it in integers."""
    (source, *_), output, name = node.inputs, node.outputs[0], node.name
    steps = [end.attrs.get(STEP) for end in (producer(source), editor.sole_reader(output)) if end]
    axes = rank(source) or 0
    if axes < 3 or len(steps) < 2 or None in steps or (norm := affine_of(node, axes)) is None:
        return False
    if (norm := norm.along(1, node.inputs[1].values.size, axes)) is None:
        return False
    # Any quantized value can stand for a weight, so take the one at which the bias rounds best.
    choices = np.where(norm.scale == 0, _NO_GAIN, np.abs(norm.scale)) / np.arange(64, 128)[:, None]
    units = choices * steps[0]
    errors = np.abs(np.rint(norm.shift / units) * units - norm.shift)
    if not errors.min(0).max() < _BIAS_ERROR * steps[1]:
        return False
    scale, shift = norm.scale.astype(np.float32), norm.shift.astype(np.float32)
    kernel = scale.reshape(-1, *[1] * (axes - 1))
    (conv,) = editor.add("Conv", source, kernel, shift, out=output, group=len(scale)).inputs
    conv.name = name
    note_scales(Layer(name, conv), choices[errors.argmin(0), np.arange(len(scale))])
    return True


@node_pass(FAKE_QUANTIZE)
def _merge_twins(editor: Editor, node: gs.Node) -> bool:
    """Exporters give each reader of a tensor a quantizer of its own."""
    alike = (n for n in readers(node.inputs[0]) if op_of(n).rounds and Grid.of(n) == Grid.of(node))
    if not (twins := [twin for twin in alike if twin is not node and twin in editor.graph.nodes]):
        return False
    for twin in twins:
        editor.redirect(editor.detach(twin), node.outputs[0])
    return True


@node_pass(FAKE_QUANTIZE)
def _drop_repeats(editor: Editor, node: gs.Node) -> bool:
    """Values that were only moved since an equal quantizer need no other."""
    maker, grid = producer(node.inputs[0]), Grid.of(node)
    while maker is not None and _commutes(maker) and op_of(maker).kernel is Kernel.MOVES:
        maker = producer(maker.inputs[0])
    if maker is None or not op_of(maker).rounds or (earlier := Grid.of(maker)).scale != grid.scale:
        return False
    if earlier.low < grid.low or earlier.high > grid.high:
        return False
    source = node.inputs[0]
    editor.redirect(editor.detach(node), source)
    return True
