"""The forward of a linear layer of which each rank holds a part. It stands in for the module's own during a run."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.tensor_operators import SumGradient, begin_split, end_split, gather, scatter
from lightning_memopt.parallel.tensor_rules import Rule, Style, is_transposed


class SplitForward(ABC):
    def __init__(self, module: nn.Module, rule: Rule, handle: int, size: int) -> None:
        self.is_split = True  # False while the weights are gathered
        self.module: Any = module
        self.rule, self.handle, self.size = rule, handle, size
        self._is_transposed = is_transposed(module)

    def __call__(self, input: Tensor) -> Tensor:
        return self.compute(input) if self.is_split else type(self.module).forward(self.module, input)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_split:
            raise ConfigurationError(
                "Under tensor_parallel a copy or pickle of the model would hold one rank's part of it. Make it before "
                "`fit`, in `setup`, or inside `trainer.strategy.gathered_weights()`."
            )
        return getattr, (self.module, "forward")

    @abstractmethod
    def compute(self, input: Tensor) -> Tensor: ...

    def product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.module.weight
        return F.linear(input, weight.t() if self._is_transposed else weight, bias)


class _Column(SplitForward):
    def compute(self, input: Tensor) -> Tensor:
        output = self.product(SumGradient.apply(input, self.handle), self.module.bias)
        if self.rule.style is Style.GATHERED_COLUMN:
            return gather(output, self.handle, self.size)
        return begin_split(output, self.handle) if self.module.training else output


class _Row(SplitForward):
    def compute(self, input: Tensor) -> Tensor:
        if self.rule.style is Style.SCATTERED_ROW:
            input = scatter(input, self.handle, self.size)
        output = end_split(self.product(input, None), self.handle)
        return output if self.module.bias is None else output + self.module.bias.to(output.dtype)


class _SharedTail(SplitForward):
    def compute(self, input: Tensor) -> Tensor:
        head, tail = self.product(input, self.module.bias).split(self.rule.parts, -1)
        return torch.cat([head, SumGradient.apply(tail, self.handle)], -1)


FORWARDS: dict[Style, type[_Column | _Row | _SharedTail]] = {
    Style.COLUMN: _Column,
    Style.GATHERED_COLUMN: _Column,
    Style.ROW: _Row,
    Style.SCATTERED_ROW: _Row,
    Style.SHARED_TAIL: _SharedTail,
}
