"""Saved-tensor hooks that behave like none: autograd drops its check for in-place writes once hooks are set."""

from torch import Tensor

from lightning_memopt._torch_internals import version_of


def pack_checked(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def unpack_checked(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        )
    return tensor
