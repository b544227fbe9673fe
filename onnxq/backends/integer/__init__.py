"""A quantized model as plain integer operations: finding them in its graph, and running them."""
