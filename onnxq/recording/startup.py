"""Starts the recorder once a program imports onnxruntime. It is run as `sitecustomize`.

Every Python below the recorded command runs this, whatever its version, so it imports next to
nothing, and leaves `sys.path` as it would have been.
"""

# mypy: ignore-errors

import os
import sys

SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
HERE = os.path.dirname(__file__)


def mark(event):
    """Leave a trace, which explains an empty recording."""
    try:
        open(os.path.join(HERE, event), "w").close()
    except EnvironmentError:  # the recording has ended
        return False
    return True


def start(sessions):
    if not mark("imported"):
        return
    try:
        from importlib.util import module_from_spec, spec_from_file_location

        spec = spec_from_file_location("onnxq_recorder", os.path.join(HERE, "recorder.py"))
        recorder = module_from_spec(spec)
        spec.loader.exec_module(recorder)
        recorder.Recorder(HERE).patch(sessions)
    except Exception as error:  # the program's import must go on
        cause = error if sys.version_info >= (3, 8) else "it needs Python 3.8 or later"
        sys.stderr.write("onnxq: The recorder cannot start: %s.\n" % cause)


class Finder:
    """Finds onnxruntime's sessions as Python would, and adds a step to their import."""

    def find_spec(self, name, path=None, target=None):
        if name != SESSIONS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next((spec for spec in specs if spec), None)
        if spec:
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                if module.__name__ == SESSIONS:  # a loader may serve other modules too
                    start(module)

            spec.loader.exec_module = exec_module
        return spec


def run_the_programs_own():
    """Python imports only the first sitecustomize, so this one passes the turn on."""
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    mark("started")
    if SESSIONS in sys.modules:
        start(sys.modules[SESSIONS])
    elif sys.version_info >= (3, 4):
        sys.meta_path.insert(0, Finder())
    run_the_programs_own()
