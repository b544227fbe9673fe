"""An AveragePool that counts its padding, as a Pad and a pool that has none.

onnxruntime's integer kernel also counts what `ceil_mode` adds past the padding, and OpenVINO's
pads with the code 0 where it needs the zero point.
"""

from collections.abc import Set

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, rewrite
from onnxq.scheme.targets import Target


def pad_before_pools(graph: gs.Graph, integer: Set[str], target: Target) -> bool:
    def rule(editor: Editor, node: gs.Node) -> bool:
        if node.op != "AveragePool" or node.name not in integer:
            return False
        miscounted = node.attrs.get("ceil_mode") or not target.pool_padding
        return bool(miscounted and node.attrs.get("count_include_pad")) and _split(editor, node)

    return rewrite(graph, rule)


def _split(editor: Editor, node: gs.Node) -> bool:
    kernel = np.array(node.attrs["kernel_shape"])
    pads = np.reshape(node.attrs.get("pads", [0] * 2 * len(kernel)), (2, -1))
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        return False
    if pads.any():
        widths = np.pad(pads, [(0, 0), (2, 0)]).reshape(-1).astype(np.int64)
        node.inputs[0] = editor.add("Pad", node.inputs[0], widths)
    node.attrs = {k: v for k, v in node.attrs.items() if k not in ("pads", "count_include_pad")}
    # ceil_mode drops a window that starts in the padding, but not one that starts in a Pad. So the
    # pool rounds down, with as much padding of its own as only the other windows can fill.
    reach = np.subtract(node.attrs.get("strides", 1), 1)
    overhang = np.minimum(reach, kernel - 1 - pads[1])
    if pads[1].any() and (overhang < reach).any() and node.attrs.pop("ceil_mode", 0):
        node.attrs["pads"] = [0] * len(kernel) + overhang.tolist()
    return True
