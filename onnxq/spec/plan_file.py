"""Plans as JSON files that users edit and commit. Per-weight masks go in an .npz beside them."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxq.archive import read_archive
from onnxq.errors import InputError, brief, nearest
from onnxq.files import check_version, read_json, staged
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.spec import WIDTHS
from onnxq.spec.plan import Float, LayerPlan, PerWeight, Plan, WeightBits

VERSION = 2  # which added `rounding`. A plan without it is written as version 1.
_Width = Annotated[int, Field(ge=WIDTHS[0], le=WIDTHS[-1], strict=True)]
_A_WIDTH = f"a width from {WIDTHS[0]} to {WIDTHS[-1]}"
_MaskReader = Callable[[Path], Mapping[str, Array]]
_SPARE_BYTES = 2**26  # of a masks file, beyond a byte for each weight
_FORMS = {
    "weight_bits": f'{_A_WIDTH}, a list with one per channel, or "float"',
    "input_bits": f'{_A_WIDTH}, or "float"',
    "rounding": '"nearest", or leave it out',
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Masked(_Strict):
    high: _Width
    low: _Width
    mask: str  # the array's name in the masks file


class _Entry(_Strict):
    weight_bits: _Width | Float | tuple[_Width, ...] | _Masked | None = None
    input_bits: _Width | Float | None = None
    rounding: Literal["nearest"] | None = None


class _File(_Strict):
    version: Literal[1, 2]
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
        fields = {"weight_bits": bits, "input_bits": entry.input_bits, "rounding": entry.rounding}
        given = {key: value for key, value in fields.items() if value is not None}
        lines.append(f"  {json.dumps(name, ensure_ascii=False)}: {json.dumps(given)}")
    version = VERSION if any(entry.rounding for entry in plan.values()) else 1
    head = {"version": version, **({"masks": masks_path(path.resolve()).name} if masks else {})}
    text = json.dumps(head)[:-1] + ', "layers": {\n' + ",\n".join(lines) + "\n}}\n"
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")
        if masks:
            np.savez_compressed(masks_path(draft), **masks)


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
        bits: WeightBits | None
        if isinstance(entry.weight_bits, _Masked):
            masks = path.parent / Path(parsed.masks or masks_path(path)).name
            bits = _per_weight(entry.weight_bits, layers[name], masks, read_masks)
        else:
            bits = entry.weight_bits
        if isinstance(bits, tuple) and len(bits) != layers[name].channels:
            raise InputError(
                f"The plan {path} gives {name!r} {len(bits)} widths, but it has "
                f"{layers[name].channels} output channels. Give one for each, or a single number."
            )
        plan[name] = LayerPlan(bits, entry.input_bits, entry.rounding)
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
        owner: type[BaseModel] = (
            _File if len(where) == 1 else _Entry if len(where) == 3 else _Masked
        )
        return f"has the unknown key {where[-1]!r}.{nearest(where[-1], owner.model_fields)}"
    if len(where) > 2:
        return f"has a wrong {where[2]} for {where[1]!r}. Give {_FORMS[where[2]]}."
    example = '{"version": 1, "layers": {"NAME": {"weight_bits": 8, "input_bits": 8}}}'
    return f"is not of the form {example}."
