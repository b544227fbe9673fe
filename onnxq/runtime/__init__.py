"""Running models. The only code that imports onnxruntime or starts LiteRT."""

import os

# onnxruntime reads this when it is imported. Nothing about a user's model may leave the machine.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
