"""The largest model that is accepted. Each limit is well above what real models need."""

import math
from collections.abc import Iterable

from onnxq.errors import InputError

MAX_NODES = 200_000  # with every call of a local function written out
MAX_NESTING = 24  # If, Loop and Scan bodies and function calls, one inside the other
MAX_RANK = 64  # numpy has no larger arrays
MAX_TENSOR_VALUES = 2**32  # in one tensor, stored or computed
# In a constant that grows out of smaller ones, in all sparse tensors once they are dense, and in
# the tensors inside local functions once each call has its copy.
MAX_GROWN_VALUES = 2**28
# One protobuf holds less than 2 GiB. The margin is for the fields around the tensors' bytes.
MAX_PROTO_BYTES = 2**31 - 2**24


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise InputError(
            f"The model's tensor {name!r} has more than the limit of {MAX_RANK} axes. "
            "Export the model with fewer."
        )


def check_tensor_size(
    name: str, shape: Iterable[int | str | None], limit: int = MAX_TENSOR_VALUES
) -> None:
    """Refuse a tensor that is too large even if each of its dynamic sizes is 1."""
    values = math.prod(size for size in shape if isinstance(size, int) and size > 0)
    if values > limit:
        raise InputError(
            f"The model's tensor {name!r} has more than the limit of {limit:,} values. "
            "Export the model with smaller shapes."
        )
