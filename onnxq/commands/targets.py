"""`onnxq targets`."""

from dataclasses import asdict, dataclass
from typing import Any

from onnxq.options.base import Options
from onnxq.options.config import resolve
from onnxq.spec.targets import TARGETS, Target


@dataclass(frozen=True)
class Targets:
    targets: tuple[Target, ...]  # the default comes first

    def to_json(self) -> dict[str, object]:
        return {"targets": list(map(_fields, self.targets))}


def _fields(target: Target) -> dict[str, object]:
    return asdict(target) | {
        "activations": target.activations.dtype.__name__,
        "symmetric": target.activations.symmetric,
        "weights": target.weights.dtype.__name__,
        "per_channel": target.weights.granularity == "channel",
    }


def targets(**options: Any) -> Targets:
    """The profiles that the `target` option can name."""
    resolve(Options, options)
    return Targets(tuple(TARGETS.values()))
