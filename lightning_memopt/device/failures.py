"""Recognizes a failed allocation."""

import errno
import math
import re

import torch

from lightning_memopt.device import HOST

# PyTorch's CPU allocator, ONNX Runtime's arena, C++ and the CUDA libraries have no exception class for it.
_MESSAGE = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|Failed to allocate memory for requested buffer"
    r"|Available memory of \d+ is smaller than requested|bad_alloc|bad allocation"
    r"|CUDA (error:|failure \d+:) out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
)


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """Returns `error` or one of its causes, if that is a failed allocation."""
    seen = set()
    while error is not None and id(error) not in seen:
        is_its_class = isinstance(error, MemoryError | torch.OutOfMemoryError)
        # Python 3.11 raises this where it cannot map more of its stack.
        is_its_class |= isinstance(error, SystemError) and HOST.address_limit() < math.inf
        if is_its_class or getattr(error, "errno", None) == errno.ENOMEM or _MESSAGE.search(str(error)):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None
