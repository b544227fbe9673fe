"""The rule table: for each op, the gradient at one input from the gradient at the output."""

from onnxq.autodiff.rules import elementwise, movement, reduction, windows

RULES = elementwise.RULES | movement.RULES | reduction.RULES | windows.RULES

# A small change of an input changes nothing, or only a shape, in the output of these.
CONSTANT_OPS = frozenset({"EyeLike", "Hardmax", "OneHot", "Range", "Shape", "Sign", "Size"})
