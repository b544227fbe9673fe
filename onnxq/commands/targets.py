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
        return {"targets": [asdict(t) | {"activations": t.activations} for t in self.targets]}


def targets(**options: Any) -> Targets:
    """The profiles that the `target` option can name."""
    resolve(Options, options)
    return Targets(tuple(TARGETS.values()))
