"""The export for firmware: `folder` writes the parameters, and `source` the network as C.

`steps` turns the operations into kernel calls, and `memory` gives each tensor its place. The
kernels are in templates/.
"""
