"""Deployment targets. A target is data: the stages read its fields, and never its name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxq.errors import InputError, nearest
from onnxq.numerics.qparams import INT8, INT8_PER_CHANNEL, UINT8, QuantSpec, ScaleForm, Scales
from onnxq.spec import WIDE, WIDTHS


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    backend: str = "onnx"  # the file format, as a key of backends.BACKENDS
    activations: QuantSpec = UINT8  # a plan may give a layer other bits, among the widths below
    weights: QuantSpec = INT8_PER_CHANNEL
    weight_widths: tuple[int, ...] = WIDTHS
    input_widths: tuple[int, ...] = WIDTHS
    stored_widths: tuple[int, ...] = ()  # if it has only these, a layer takes the next that fits
    packing: bool = True  # weights below 8 bits are packed, and unpacked at load
    scales: Scales = "fixed"
    integer_ops: bool = True  # Clip and Pad may work on integers, between a Q and its DQ
    float_ops: tuple[str, ...] = ()  # never given integer inputs, besides those with no kernel
    # Ops that it runs on quantized values in any form, besides those that onnxruntime does.
    integer_kernels: tuple[str, ...] = ()
    # The ops whose kernels dictate the scale and the zero point of their result.
    fixed_outputs: Mapping[str, tuple[float, int]] = field(default_factory=dict, hash=False)
    fully_integer: bool = False  # every op with a kernel runs in integers, not only between layers
    gate_factors: bool = False  # equalization may pass through HardSwish and SiLU, for one more op
    float_joins: bool = False  # an output's parts may be dequantized before they are joined
    float_layers: bool = True  # a layer may keep float arithmetic where that is faster or safer
    dynamic_scales: bool = True  # it has fast kernels for scales that are found at run time
    blocks: bool = False  # it has kernels for block-wise weights, which stay packed in memory
    contrib_ops: bool = False  # it runs onnxruntime's com.microsoft ops
    reshape_layers: bool = True  # pad channels and rewrite ConvTranspose for onnxruntime's kernels
    pairs_per_tap: bool = False  # products pair up within a kernel position: channels must be even
    unsigned_weights: bool = True  # it has kernels for uint8 weights, which cannot saturate
    pool_padding: bool = True  # an integer AveragePool may count its own padding
    global_pools: bool = True  # otherwise its compiler rounds them badly, and Convs stand in
    integer_bias: bool = True  # an int32 behind a DQ, in place of the same values as floats
    casts: bool = True  # a float layer's weights may come through a Cast, in place of a DQ
    dynamic_shapes: bool = True  # otherwise its compilers want every size fixed
    newest_opset: int | None = None  # that its compiler reads
    costs: Literal["native", "wasm", "npu"] = "native"  # the times by which float layers are chosen
    # onnxruntime's integer kernels stand in badly for its own: they may saturate, or round more.
    # So the fit and every figure come from running the Q and DQ nodes as they are written.
    as_written: bool = False
    was_run: bool = False  # on its own runtime. Otherwise it only follows the vendor's rules.

    @property
    def compiled(self) -> bool:
        """Whether a vendor's compiler is to take the ONNX file whole."""
        return self.fully_integer and self.backend == "onnx"

    def __post_init__(self) -> None:
        if not (self.weights.signed and self.weights.symmetric):
            raise ValueError("The fit makes only signed weights with a zero point of 0.")


_ONNXRUNTIME = Target(
    "onnxruntime",
    "onnxruntime on x86 and ARM CPUs",
    gate_factors=True,
    blocks=True,
    contrib_ops=True,
    was_run=True,
)
_SYMMETRIC = Target(
    "int8-symmetric",
    "TensorRT, and others that want symmetric int8",
    activations=INT8,
    weight_widths=(8,),
    input_widths=(8,),
    packing=False,
    integer_ops=False,
    float_layers=False,
    dynamic_scales=False,
    unsigned_weights=False,
    reshape_layers=False,
    integer_bias=False,  # TensorRT has no DQ from int32
    casts=False,
    as_written=True,
)
_TFLITE_KERNELS = (
    "Abs BatchNormalization Clip Div Elu Exp Gather Gelu GlobalMaxPool HardSigmoid HardSwish "
    "Identity LogSoftmax Max Min Mul Neg Pad PRelu ReduceMax ReduceMean ReduceSum Resize Softmax "
    "SpaceToDepth Sub Sum Tanh"
)
# Their compilers take a graph whole only if each op stands between a DQ and a Q of its own.
_NPU = replace(
    _SYMMETRIC,
    activations=UINT8,
    fully_integer=True,
    integer_bias=True,
    dynamic_shapes=False,
    was_run=True,
)
# Not Pow: its exponent would be rounded, and a negative number has only whole powers.
_QNN_KERNELS = (
    "Abs Add Div Elu Exp Gather Gelu GlobalMaxPool HardSigmoid HardSwish Identity "
    "InstanceNormalization LayerNormalization Log LogSoftmax Max Min Mul Neg PRelu Reciprocal "
    "ReduceMax ReduceMean ReduceMin ReduceSum Resize Softmax Softplus SpaceToDepth Sqrt Sub Tanh "
    "Where"
)
_RKNN_KERNELS = (
    "Add Elu GlobalMaxPool HardSigmoid HardSwish Identity Mul PRelu ReduceMax ReduceMean Resize "
    "Softplus SpaceToDepth Sub Tanh"
)

TARGETS = {
    target.name: target
    for target in (
        _ONNXRUNTIME,
        # OpenVINO does not fold the nodes that unpack weights, and gets their result wrong.
        Target(
            "openvino",
            "OpenVINO on CPUs",
            weight_widths=(8,),
            packing=False,
            dynamic_scales=False,
            pairs_per_tap=True,
            unsigned_weights=False,
            pool_padding=False,
            was_run=True,
        ),
        Target(
            "web", "onnxruntime-web on WebAssembly", contrib_ops=True, costs="wasm", was_run=True
        ),
        _SYMMETRIC,
        replace(
            _SYMMETRIC,
            name="npu-pow2",
            summary="NPUs that rescale by shifting",
            scales="pow2",
            weights=INT8,  # they have one shift for a layer
            integer_bias=True,
            dynamic_shapes=False,
        ),
        replace(
            _NPU,
            name="tflite",
            summary="LiteRT, TFLite Micro and Ethos-U",
            backend="tflite",
            activations=QuantSpec(signed=True),
            weight_widths=WIDTHS,
            stored_widths=(4, 8),
            integer_kernels=tuple(_TFLITE_KERNELS.split()),
            fixed_outputs={
                "LogSoftmax": (1 / 16, 127),
                "Sigmoid": (1 / 256, -128),
                "Softmax": (1 / 256, -128),
                "Tanh": (1 / 128, 0),
            },
            gate_factors=True,
            float_joins=True,
        ),
        replace(
            _NPU,
            name="qnn",
            summary="Qualcomm's NPUs, through QNN's HTP backend",
            input_widths=(8, WIDE),
            integer_kernels=tuple(_QNN_KERNELS.split()),
            costs="npu",
        ),
        replace(
            _NPU,
            name="rknn",
            summary="Rockchip's NPUs, through rknn-toolkit2",
            integer_kernels=tuple(_RKNN_KERNELS.split()),
            global_pools=False,
            newest_opset=19,
            float_joins=True,
        ),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"There is no target {name!r}.{nearest(name, TARGETS)}")
    return TARGETS[name]


@dataclass(frozen=True)
class Scheme:
    """The form of the written model: a target, and the user's choices within it."""

    target: Target = _ONNXRUNTIME
    scale_form: ScaleForm = field(default_factory=ScaleForm)
    bias_bits: int | None = None
    quantize_outputs: bool = False
    all_integer: bool = False
    float_nodes: frozenset[str] = frozenset()  # by name; a layer among them keeps float weights too
    integer_io: bool = False  # the caller gives and gets quantized values
    contrib_ops: bool = False  # com.microsoft ops may be written
    widens: bool = False  # the fallback gives a layer 16-bit activations, in place of float
    float_bodies: bool = False  # the layers in an If, Loop or Scan get only small weights

    @property
    def gate_factors(self) -> bool:
        """Training and the options for firmware keep to the model's own ops, where they can."""
        return self.target.gate_factors and (self.target.fully_integer or not self.all_integer)

    @property
    def integer_gates(self) -> bool:
        """HardSwish and HardSigmoid in integers need scales of 3/k and a zero point to match."""
        target = self.target
        return target.integer_ops and not target.activations.symmetric and self.scale_form.fine
