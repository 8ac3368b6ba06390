"""Finds vocabulary projections: linear layers by their sizes, and products with a weight as they are called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import only_inlined
from lightning_memopt.blocks.routing import OutsideBlocks

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_WIDER_THAN_AN_MLP = 8
_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}


def vocabularies(model: nn.Module) -> set[int]:
    return {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}


def linear_heads(model: nn.Module) -> dict[str, nn.Linear]:
    """Returns the linear layers with as many outputs as an embedding has rows, or more than any MLP has."""
    sizes = vocabularies(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module.out_features > module.in_features * (1 if module.out_features in sizes else _WIDER_THAN_AN_MLP)
    }


def vocabulary_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the matrices with a row for each word of the largest vocabulary."""
    size = max(vocabularies(model), default=0)
    return {name: weight for name, weight in model.named_parameters() if _is_for(weight, size)}


def heads_of(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that may project to a vocabulary, and so must not become part of a block."""
    size = max(vocabularies(model), default=0)
    others = [
        module
        for module in model.modules()
        if not isinstance(module, nn.Embedding | nn.Linear)
        and any(_is_for(weight, size) for weight in module.parameters(recurse=False))
    ]
    return [*linear_heads(model).values(), *others]


def _is_for(weight: Tensor, size: int) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.ndim == 2 and max(weight.shape) == size > min(weight.shape)


class InLayer(TorchFunctionMode):
    """Intercepts `F.linear` during the forward of a linear layer, even a subclass's forward."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._linear = linear

    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs or {})


class InStep(OutsideBlocks):
    """Intercepts products with a matrix of one of some shapes, such as `hidden @ embedding.weight.T`."""

    def __init__(self, linears: Mapping[tuple[int, ...], Linear]) -> None:
        super().__init__()
        self._linears = linears
        self.has_found = False

    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = None if torch.compiler.is_compiling() else _as_linear(function, args, kwargs)
        if found is None or not (linear := self._linears.get(tuple(found[1].shape))):
            return function(*args, **kwargs)
        self.has_found = True
        return linear(*found)


def _as_linear(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Any] | None:
    """Returns the arguments of `F.linear` that the call amounts to, if there are any."""
    if function is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
        return named["input"], named["weight"], named.get("bias")
    if function in _PRODUCTS and len(args) == 2 and not kwargs and isinstance(args[1], Tensor) and args[1].ndim == 2:
        return args[0], args[1].t(), None
    if function is torch.einsum and len(args) == 3 and isinstance(args[0], str) and args[2].ndim == 2:
        operands, _, result = args[0].replace(" ", "").partition("->")
        hidden, _, weight = operands.partition(",")
        classes = weight.replace(hidden[-1], "")
        is_distinct = len(set(letters := hidden.replace(".", "") + classes)) == len(letters)
        if len(classes) == 1 and is_distinct and hidden[-1] != "." and result == hidden[:-1] + classes:
            return args[1], args[2] if weight[0] == classes else args[2].t(), None
    return None
