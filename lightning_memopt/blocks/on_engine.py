"""Sends a block's call to the engine, or only its matrix products, or leaves it to eager PyTorch."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from lightning_memopt._compat.torch import UnderCompiler
from lightning_memopt.blocks.autotune import Autotuner, Candidate, largest_matrix
from lightning_memopt.blocks.captured import CapturedBlock
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, EngineUse, Inner
from lightning_memopt.engine.capture import Engine, Variant
from lightning_memopt.engine.coverage import Coverage


class OnEngine:
    def __init__(
        self, name: str, block: nn.Module, engine: Engine, autotuner: Autotuner | None, has_budget: bool
    ) -> None:
        self._name, self._block, self._autotuner, self._has_budget = name, block, autotuner, has_budget
        self.captured = CapturedBlock(name, block, engine)
        self._has_used_matmul = False

    def is_used(self, policy: BlockPolicy) -> bool:
        """Tells whether the block trains on the engine."""
        candidate = self._candidate(policy)
        return policy.engine == EngineUse.ALWAYS or bool(candidate and candidate.is_on_engine)

    def is_being_timed(self, policy: BlockPolicy) -> bool:
        return bool((candidate := self._candidate(policy)) and candidate.is_due)

    def __call__(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        forward, args, kwargs, _ = call
        is_training = torch.is_grad_enabled()

        def compute(compiled: Any) -> Any:
            return inner(BlockCall(forward, args, kwargs, compiled), policy)

        if policy.has_filled_cache and not is_training:  # each block would need a graph of its own, for one token
            if self.is_used(policy):
                self.captured.fall_back("decoding from a key-value cache")
        elif policy.engine == EngineUse.ALWAYS:  # for evaluation all blocks share one graph
            return self.captured.run(
                forward, args, kwargs, Variant(policy.recompute if is_training else "off"), compute
            )
        if not is_training or isinstance(forward, UnderCompiler):
            return inner(call, policy)
        eager = self._with_matmul(call, policy)
        if not (self._autotuner and (candidate := self._candidate(policy))):
            return inner(eager, policy)
        variant = self._autotuner.variant(self._name, self._block, (args, kwargs), policy.recompute)
        if candidate.is_on_engine:
            return self.captured.run(forward, args, kwargs, variant, compute)
        if candidate.is_due:
            timing = self.captured.timed(forward, eager.forward, args, kwargs, variant, saves_memory=self._has_budget)
            self._autotuner.record(self._name, timing)
        with candidate.running_eagerly():
            return inner(eager, policy)

    def graphs(self, policy: BlockPolicy) -> list[Coverage]:
        return self.captured.graphs if self.is_used(policy) else []

    def fallbacks(self, policy: BlockPolicy, why_eager: str | None) -> list[str]:
        """Returns what stays in PyTorch. `why_eager` is the caller's reason for all of it, if it has one."""
        if self.is_used(policy) and not why_eager:
            return list(self.captured.fallbacks)
        if not why_eager and (candidate := self._candidate(policy)):
            why_not = candidate.why_not if candidate.key else "only training is timed on both engines"
            reasons = list(self.captured.fallbacks) or [f"all of it, as {why_not}"]
        else:
            reasons = [f"all of it, as {why_eager or 'that is faster within `memory_budget`, or all that fits'}"]
        return reasons + ["only its large linear layers are on ONNX Runtime"] * self._has_used_matmul

    def _candidate(self, policy: BlockPolicy) -> Candidate | None:
        is_open = policy.engine == EngineUse.IF_FASTER
        return self._autotuner.candidates[self._name] if self._autotuner and is_open else None

    def _with_matmul(self, call: BlockCall, policy: BlockPolicy) -> BlockCall:
        """Selective recompute has to see the products. Watching for them slows a small block, and ends a fast path."""
        matmul = self._autotuner and self._autotuner.matmul
        if not matmul or policy.recompute == "selective" or not policy.in_step:
            return call
        first = next((each for each in (*call.args, *call.kwargs.values()) if type(each) is torch.Tensor), None)
        if first is None or first.is_nested or not matmul.is_worth(first.shape[:-1].numel(), self._largest_matrix):
            return call
        if not (self._block.training or any(weight.requires_grad for weight in self._block.parameters())):
            return call
        return call._replace(forward=matmul.routing(call.forward, partial(setattr, self, "_has_used_matmul", True)))

    @cached_property
    def _largest_matrix(self) -> int:
        return largest_matrix(self._block)
