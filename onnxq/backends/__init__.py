"""The forms that a quantized model is written in."""
