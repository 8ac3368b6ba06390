"""Has the forwards that stand in during a run for those of split layers, and of modules with "shared" weights."""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.tensor.operators import (
    SumGradient,
    begin_split,
    end_split,
    gather,
    pause_split,
    scatter,
    share,
)
from lightning_memopt.parallel.tensor.rules import DROPOUTS, Rule, Style, is_transposed


class StandIn:
    module: Any
    is_split = True  # False while the weights are gathered

    def _standing_in(self, forward: Callable[..., Any]) -> AbstractContextManager[None]:
        """Takes a function: Dynamo tells other callables apart by identity, which would compile every block."""
        return attributes(self.module, forward=forward, __reduce_ex__=self._reduce_module)

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """A copy or pickle is the ordinary layer."""
        if self.is_split:
            raise ConfigurationError(
                "Under tensor_parallel a copy or pickle of the model would hold one rank's part of it. Make it before "
                "`fit`, in `setup`, or inside `trainer.strategy.gathered_weights()`."
            )
        usual: Any = type(self.module).__reduce_ex__
        build, arguments, state, *_ = usual(self.module, protocol)
        return build, arguments, {name: state[name] for name in state if name not in ("forward", "__reduce_ex__")}


class SharedWeights(StandIn):
    """Sums the gradient of their uses in the module's forward. Any other, such as a penalty, is whole on each rank."""

    def __init__(self, module: nn.Module, weights: Container[nn.Parameter], handle: int) -> None:
        self.module, self._handle = module, handle
        own = ((owner, *each) for owner in module.modules() for each in owner.named_parameters(recurse=False))
        self._weights = [(owner, name, weight) for owner, name, weight in own if weight in weights]

    def installed(self) -> AbstractContextManager[None]:
        @wraps(self.module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            weights = [each for each in self._weights if self.is_split and each[1] not in each[0].__dict__]
            for owner, name, weight in weights:
                owner.__dict__[name] = share(weight.clone() if shard_of(weight) else weight, self._handle)
            try:
                return type(self.module).forward(self.module, *args, **kwargs)
            finally:
                for owner, name, _ in weights:
                    del owner.__dict__[name]

        return self._standing_in(forward)


class SplitLayer(StandIn):
    def __init__(
        self,
        module: nn.Module,
        rule: Rule,
        handle: int,
        size: int,
        running: Callable[[nn.Module], AbstractContextManager[None]] = nullcontext,  # type: ignore[assignment]
    ) -> None:
        """`running` shows the layer its parts, where no block has done so."""
        self.module, self.rule, self._handle, self._size, self._running = module, rule, handle, size, running
        self._is_transposed = is_transposed(module)

    def installed(self) -> AbstractContextManager[None]:
        def forward(input: Tensor) -> Tensor:
            if self.rule.style in DROPOUTS:
                return self._dropout(input)
            if not shard_of(self.module.weight):
                return self._forward(input)
            with self._running(self.module):
                return self._forward(input)

        return self._standing_in(forward)

    def _dropout(self, input: Tensor) -> Tensor:
        dropout = partial(type(self.module).forward, self.module)
        if not (self.is_split and self.module.training):
            return dropout(input)
        if self.rule.style is Style.COLUMN_DROPOUT:
            return dropout(pause_split(input, self._handle))
        mask = dropout(input.new_ones(*input.shape[:-1], input.shape[-1] * self._size))
        return input * scatter(mask, self._handle, self._size)

    def _forward(self, input: Tensor) -> Tensor:
        style = self.rule.style
        if not self.is_split:
            return self._product(input, self.module.bias)
        if style is Style.COLUMN:
            return begin_split(self._column(input), self._handle) if self.module.training else self._column(input)
        if style is Style.ROW:
            return self._row(input)
        if style is Style.GATHERED_COLUMN:
            return gather(self._column(input), self._handle, self._size)
        if style is Style.SCATTERED_ROW:
            return self._row(scatter(input, self._handle, self._size))
        assert style is Style.SHARED_TAIL
        head, tail = self._product(input, self.module.bias).split(self.rule.parts, -1)
        return torch.cat([head, SumGradient.apply(tail, self._handle)], -1)

    def _column(self, input: Tensor) -> Tensor:
        return self._product(SumGradient.apply(input, self._handle), self.module.bias)

    def _row(self, input: Tensor) -> Tensor:
        output, bias = end_split(self._product(input, None), self._handle), self.module.bias
        return output if bias is None else output + bias.to(output.dtype)

    def _product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.module.weight
        return F.linear(input, weight.t() if self._is_transposed else weight, bias)
