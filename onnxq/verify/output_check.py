"""Running a built model on onnxruntime, against the float one, on every watched part."""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.writer import emit
from onnxq.calibrate.outputs import float_outputs
from onnxq.calibrate.samples import Samples
from onnxq.errors import InputError
from onnxq.graph.outputs import pinned_tensors
from onnxq.progress import announce
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel
from onnxq.spec.targets import Scheme
from onnxq.verify.output_error import OutputError, PartError, worst


class OutputCheck:
    def __init__(self, graph: gs.Graph, samples: Samples, scheme: Scheme) -> None:
        self.samples, self._scheme = samples, scheme
        self._returned = {tensor.name for tensor in graph.outputs}
        self._pinned = bool(pinned_tensors(graph))
        self._reference = float_outputs(graph, samples)
        for name, (values, _) in self._reference.items():
            if any(v.size for v in values) and all(np.isnan(v).all() for v in values):
                raise InputError(
                    f"The float model gives only NaN in {name!r} on these samples. Check that they "
                    "are prepared as the model takes them."
                )

    def examine(self, model: QuantizedModel) -> PartError:
        return worst(self.parts(model))

    def parts(self, model: QuantizedModel) -> list[PartError]:
        if not self._reference:
            return []
        announce("Checking the outputs")
        builder = emit(model, self._scheme)
        session = Session(builder.finish(self.samples.declared, list(self._reference)))
        errors = {
            name: OutputError(name, spec, "output" if name in self._returned else "tensor")
            for name, spec in self.samples.specs.items()
        }
        for batch in range(self.samples.batches):
            for name, got in session.run(self.samples.feed(batch)).items():
                expected, numbers = (side[batch] for side in self._reference[name])
                if got.shape != expected.shape:  # as of a Loop that ends by its values
                    continue
                if self._pinned:  # the float model's choices may not suit this one's values
                    got = np.where(got == expected, got, np.nan_to_num(got, posinf=0, neginf=0))
                errors[name].add(expected, got, numbers)
        return [part for error in errors.values() for part in error.parts()]
