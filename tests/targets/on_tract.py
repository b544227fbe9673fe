"""Sonos's tract, which reads the files of other targets."""

from importlib.util import find_spec

import numpy as np

ABSENT = None if find_spec("tract") else "needs `pip install tract`"


def tract_outputs(file, samples):
    """The first output for each sample of a model with one float input."""
    import tract

    model = tract.onnx().load(str(file))
    model.set_input_fact(0, ",".join(map(str, [1, *samples.shape[1:], "f32"])))
    model.set_output_fact(0, None)
    runnable = model.into_model().into_runnable()
    return np.concatenate([runnable.run([one[None]])[0].to_numpy() for one in samples])
