"""The forward of a linear layer of which each rank holds a part. It stands in for the module's own during a run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.sharded_parameter import shard_of, unwrapped
from lightning_memopt.parallel.tensor.operators import SumGradient, begin_split, end_split, gather, scatter
from lightning_memopt.parallel.tensor.rules import Rule, Style, is_transposed


class SplitLayer:
    def __init__(
        self, module: nn.Module, rule: Rule, handle: int, size: int, require_group: Callable[[], None] = lambda: None
    ) -> None:
        self._require_group = require_group
        self.is_split = True  # False while the weights are gathered
        self._module: Any = module
        self._rule, self._handle, self._size = rule, handle, size
        self._is_transposed = is_transposed(module)

    def installed(self) -> AbstractContextManager[None]:
        # Dynamo tells functions apart by their code, and other callables by identity, which would compile every block.
        def forward(input: Tensor) -> Tensor:
            if not shard_of(self._module.weight):
                return self._forward(input)
            self._require_group()  # it is in no block
            with unwrapped(self._module.parameters()):
                return self._forward(input)

        return attributes(self._module, forward=forward, __reduce_ex__=self._reduce_module)

    def _forward(self, input: Tensor) -> Tensor:
        style = self._rule.style
        if not self.is_split:
            return self._product(input, self._module.bias)
        if style is Style.COLUMN:
            return begin_split(self._column(input), self._handle) if self._module.training else self._column(input)
        if style is Style.ROW:
            return self._row(input)
        if style is Style.GATHERED_COLUMN:
            return gather(self._column(input), self._handle, self._size)
        if style is Style.SCATTERED_ROW:
            return self._row(scatter(input, self._handle, self._size))
        assert style is Style.SHARED_TAIL
        head, tail = self._product(input, self._module.bias).split(self._rule.parts, -1)
        return torch.cat([head, SumGradient.apply(tail, self._handle)], -1)

    def _column(self, input: Tensor) -> Tensor:
        return self._product(SumGradient.apply(input, self._handle), self._module.bias)

    def _row(self, input: Tensor) -> Tensor:
        output, bias = end_split(self._product(input, None), self._handle), self._module.bias
        return output if bias is None else output + bias.to(output.dtype)

    def _product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._module.weight
        return F.linear(input, weight.t() if self._is_transposed else weight, bias)

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """A copy or pickle is the ordinary layer."""
        if self.is_split:
            raise ConfigurationError(
                "Under tensor_parallel a copy or pickle of the model would hold one rank's part of it. Make it before "
                "`fit`, in `setup`, or inside `trainer.strategy.gathered_weights()`."
            )
        usual: Any = type(self._module).__reduce_ex__
        build, arguments, state, *_ = usual(self._module, protocol)
        return build, arguments, {name: state[name] for name in state if name not in ("forward", "__reduce_ex__")}
