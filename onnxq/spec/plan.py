"""The plan: bits for each layer's weights and input, in the model's own layer names.

Users edit and commit it as a JSON file. Per-weight masks go in an .npz beside that.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from onnxq.archive import read_archive
from onnxq.errors import InputError, brief, nearest
from onnxq.files import check_version, read_json, staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics.qparams import QuantSpec
from onnxq.spec import BLOCK_SIZE_FORM, FLOAT_WIDTH, WIDE, WIDTHS, BlockSize
from onnxq.spec.targets import TARGETS, Target

Float = Literal["float"]
FLOAT: Float = "float"

# In place of an input's bits: 8 of them, at a scale that is found on every run.
Dynamic = Literal["dynamic", "dynamic-per-row"]
DYNAMIC: Dynamic = "dynamic"
DYNAMIC_PER_ROW: Dynamic = "dynamic-per-row"

# 2 added `rounding` and dynamic scales, and 3 `block_size` and 16-bit inputs. A plan gets the
# lowest that holds it.
VERSION = 3
_Width = Annotated[int, Field(ge=WIDTHS[0], le=WIDTHS[-1], strict=True)]
_A_WIDTH = f"a width from {WIDTHS[0]} to {WIDTHS[-1]}"
_MaskReader = Callable[[Path], Mapping[str, Array]]
_SPARE_BYTES = 2**26  # of a masks file, beyond a byte for each weight
_FORMS = {
    "weight_bits": f'{_A_WIDTH}, a list with one per channel, or "float"',
    "input_bits": f'{_A_WIDTH}, {WIDE}, "{DYNAMIC}", "{DYNAMIC_PER_ROW}" or "float"',
    "rounding": '"nearest", or leave it out',
    "block_size": BLOCK_SIZE_FORM,
}


@dataclass(frozen=True, eq=False)
class PerWeight:
    """Two widths, mixed within a layer."""

    high: int
    low: int
    mask: Array  # of the weight's shape; true where a weight gets the high width


WeightBits = int | Float | tuple[int, ...] | PerWeight  # a tuple has one width per channel
InputBits = int | Float | Dynamic


@dataclass(frozen=True)
class LayerPlan:
    """None leaves the choice to onnxq."""

    weight_bits: WeightBits | None = None
    input_bits: InputBits | None = None  # "float" means float arithmetic, on weights still small
    rounding: Literal["nearest"] | None = None  # in place of the fit to the data
    block_size: int | None = None  # weights that share a scale; 0 for all those of a channel

    @property
    def integer(self) -> bool:
        """Whether its arithmetic is in integers, at a calibrated scale."""
        return isinstance(self.input_bits, int)

    @property
    def wide(self) -> bool:
        return self.input_bits == WIDE

    @property
    def dynamic(self) -> Dynamic | None:
        return next((kind for kind in (DYNAMIC, DYNAMIC_PER_ROW) if kind == self.input_bits), None)


Plan = Mapping[str, LayerPlan]


def bits_per_weight(layer: Layer, bits: WeightBits | None) -> Array | None:
    """Each weight's width, in the weight's shape. None for float weights."""
    if isinstance(bits, PerWeight):
        return np.where(bits.mask, np.uint8(bits.high), np.uint8(bits.low))
    if isinstance(bits, tuple):
        return layer.per_weight(np.array(bits, np.uint8))
    return np.broadcast_to(np.uint8(bits), layer.weight.shape) if isinstance(bits, int) else None


def mean_bits(bits: WeightBits | InputBits | None) -> float:
    if isinstance(bits, PerWeight):
        return bits.low + (bits.high - bits.low) * float(bits.mask.mean())
    return float(np.mean(bits)) if isinstance(bits, int | tuple) else float(FLOAT_WIDTH)


def is_narrow(plan: Plan) -> bool:
    """Whether any weights or input have fewer bits than the type that holds them."""
    sides = (bits for entry in plan.values() for bits in (entry.weight_bits, entry.input_bits))
    return any(QuantSpec(width).narrow for bits in sides for width in widths_used(bits))


def has_narrow_weights(plan: Plan, target: Target) -> bool:
    return any(widths_used(entry.weight_bits) - {target.weights.bits} for entry in plan.values())


def widths_used(bits: WeightBits | InputBits | None) -> set[int]:
    if isinstance(bits, PerWeight):
        return {bits.high, bits.low}
    return set(bits) if isinstance(bits, tuple) else {bits} if isinstance(bits, int) else set()


def check_widths(
    who: str, bits: WeightBits | InputBits | None, allowed: Sequence[int], target: Target
) -> None:
    if extra := sorted(widths_used(bits) - set(allowed)):
        own = (
            f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 2 else " or ".join(map(str, allowed))
        )
        wide = " or ".join(name for name, t in TARGETS.items() if WIDE in t.input_widths)
        raise InputError(
            f"{who} {extra[0]} bits, which the target {target.name} does not have. "
            f"Use {own}, or {f'--target {wide}' if extra[0] == WIDE else 'another target'}."
        )


@dataclass(frozen=True)
class Choices:
    """A complete plan, and the parts of it that the user left to onnxq."""

    plan: Plan
    reasons: Mapping[str, str]  # why each layer with float arithmetic has it
    open_arithmetic: frozenset[str]  # the layers whose arithmetic the user left to onnxq
    open_weights: frozenset[str]  # and those whose weight bits
    open_inputs: frozenset[str] = frozenset()  # and the integer ones whose input bits
    trained: frozenset[str] = frozenset()  # the layers in which onnxq adds no rounding of its own

    @property
    def all_open(self) -> bool:
        """Whether there are layers that onnxq rounds, and each may go all the way to float."""
        rounded = {name: entry for name, entry in self.plan.items() if name not in self.trained}
        return bool(rounded) and all(
            (name in self.open_weights or entry.weight_bits == FLOAT)
            and (name in self.open_arithmetic or entry.input_bits == FLOAT)
            for name, entry in rounded.items()
        )

    @property
    def movable(self) -> frozenset[str]:
        """The integer layers that may still get float arithmetic, or 16 bits in its place."""
        last = (FLOAT, WIDE)
        return frozenset(n for n in self.open_arithmetic if self.plan[n].input_bits not in last)

    def with_wide(self, names: Iterable[str]) -> "Choices":
        changed = {name: replace(self.plan[name], input_bits=WIDE) for name in names}
        return replace(self, plan={**self.plan, **changed})

    def with_dynamic(self, kinds: Mapping[str, Dynamic]) -> "Choices":
        changed = {name: replace(self.plan[name], input_bits=kind) for name, kind in kinds.items()}
        reasons = {name: why for name, why in self.reasons.items() if name not in kinds}
        return replace(self, plan={**self.plan, **changed}, reasons=reasons)

    def with_nearest(self, names: Iterable[str]) -> "Choices":
        changed = {name: replace(self.plan[name], rounding="nearest") for name in names}
        return replace(self, plan={**self.plan, **changed})

    def with_float(self, reasons: Mapping[str, str], weights: bool = False) -> "Choices":
        """These layers get float arithmetic, and with `weights` float weights too."""
        changed = {
            n: LayerPlan(FLOAT, FLOAT) if weights else replace(self.plan[n], input_bits=FLOAT)
            for n in reasons
        }
        return replace(self, plan={**self.plan, **changed}, reasons={**self.reasons, **reasons})


class _Masked(BaseModel, extra="forbid"):
    high: _Width
    low: _Width
    mask: str  # the array's name in the masks file


class _Entry(BaseModel, extra="forbid"):
    weight_bits: _Width | Float | tuple[_Width, ...] | _Masked | None = None
    input_bits: _Width | Literal[16] | Float | Dynamic | None = None
    rounding: Literal["nearest"] | None = None
    block_size: BlockSize | None = None


class _File(BaseModel, extra="forbid"):
    version: Literal[1, 2, 3]
    masks: str | None = None
    layers: dict[str, _Entry]


def masks_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.stem}.masks.npz")


def save_plan(plan: Plan, path: Path) -> None:
    """One line per layer, so that a diff shows which layers changed."""
    masks: dict[str, Any] = {}
    lines = []
    for name, entry in plan.items():
        bits: Any = entry.weight_bits
        if isinstance(bits, PerWeight):
            key = f"mask{len(masks)}"
            masks[key] = bits.mask
            bits = {"high": bits.high, "low": bits.low, "mask": key}
        fields = vars(entry) | {"weight_bits": bits}
        given = {key: value for key, value in fields.items() if value is not None}
        lines.append(f"  {json.dumps(name, ensure_ascii=False)}: {json.dumps(given)}")
    version = max(map(_version, plan.values()), default=1)
    head = {"version": version, **({"masks": masks_path(path.resolve()).name} if masks else {})}
    text = json.dumps(head)[:-1] + ', "layers": {\n' + ",\n".join(lines) + "\n}}\n"
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")
        if masks:
            np.savez_compressed(masks_path(draft), **masks)


def _version(entry: LayerPlan) -> int:
    if entry.block_size is not None or entry.wide:
        return 3
    return 2 if entry.rounding or entry.dynamic else 1


def load_plan(path: Path, layers: Mapping[str, Layer]) -> Plan:
    """The plan's entries, checked against the model's layers."""
    content = read_json(path, "plan")
    if isinstance(content, dict) and "version" in content:
        check_version(f"The plan {path}", content["version"], VERSION, oldest=1)
    try:
        parsed = _File.model_validate(content)
    except ValidationError as error:
        raise InputError(f"The plan {path} {_fault(error)}") from error
    most_bytes = sum(layer.weight.size for layer in layers.values()) + _SPARE_BYTES
    plan, read_masks = {}, cache(lambda file: read_archive(file, most_bytes)[1])
    for name, entry in parsed.layers.items():
        if name not in layers:
            raise InputError(
                f"The plan {path} names {name!r}, which is not a layer.{nearest(name, layers)}"
            )
        bits: Any = entry.weight_bits
        if isinstance(bits, _Masked):
            masks = path.parent / Path(parsed.masks or masks_path(path)).name
            bits = _per_weight(bits, layers[name], masks, read_masks)
        if isinstance(bits, tuple) and len(bits) != layers[name].channels:
            raise InputError(
                f"The plan {path} gives {name!r} {len(bits)} widths, but it has "
                f"{layers[name].channels} output channels. Give one for each, or a single number."
            )
        plan[name] = LayerPlan(bits, entry.input_bits, entry.rounding, entry.block_size)
    return plan


def _per_weight(entry: _Masked, layer: Layer, path: Path, read: _MaskReader) -> PerWeight:
    try:
        mask = read(path).get(entry.mask)
        if mask is None or mask.shape != layer.weight.shape or mask.dtype.kind != "b":
            raise ValueError(f"{layer.name!r} needs booleans of shape {layer.weight.shape}")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {entry.mask!r} from {path}: {brief(error)}. Keep the masks file beside "
            "the plan, as it was written for this model."
        ) from error
    if entry.high >= entry.low:
        return PerWeight(entry.high, entry.low, mask)
    return PerWeight(entry.low, entry.high, ~mask)


def _fault(error: ValidationError) -> str:
    faults = error.errors()
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    where = [str(part) for part in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        owners: dict[int, type[BaseModel]] = {1: _File, 3: _Entry}
        known = owners.get(len(where), _Masked).model_fields
        return f"has the unknown key {where[-1]!r}.{nearest(where[-1], known)}"
    if len(where) > 2:
        return f"has a wrong {where[2]} for {where[1]!r}. Give {_FORMS[where[2]]}."
    example = '{"version": 1, "layers": {"NAME": {"weight_bits": 8, "input_bits": 8}}}'
    return f"is not of the form {example}."
