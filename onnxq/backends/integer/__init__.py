"""A quantized model as plain integer operations: reading them, running them, writing them out."""
