"""Runs one block's forward inside its wrappers."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import UnderCompiler, tensors_in
from lightning_memopt.autograd.saved_tensors import SavedBytes, can_hook_saved_tensors, is_within_checkpoint
from lightning_memopt.blocks.autotune import Autotuner
from lightning_memopt.blocks.huggingface import cache_deferral, without_own_checkpointing
from lightning_memopt.blocks.on_engine import OnEngine
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, BlockWrapper, EngineUse, Gathering, Inner, Peers
from lightning_memopt.blocks.recompute.advice import RecomputeAdvice
from lightning_memopt.blocks.recompute.first_step import FirstStepChecks
from lightning_memopt.blocks.recompute.walk import WALKED
from lightning_memopt.blocks.recompute.wrapper import FirstRun, Recompute
from lightning_memopt.blocks.routing import Args, Forward, Kwargs, WhenCompiled
from lightning_memopt.blocks.selection import Segment, run_segments
from lightning_memopt.blocks.slicing import SLICED, Slicing
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.heap import Heap
from lightning_memopt.engine.capture import Engine
from lightning_memopt.errors import Notices
from lightning_memopt.report import LayerReport

_WORTH_A_REPLAY = MIB // 8  # in one call of a block that was added for its memory


@dataclass(frozen=True)
class BlockSetup:
    """Holds what all blocks of a run have in common."""

    recompute: str | None  # the user's choice
    replaces_checkpointing: bool
    has_budget: bool
    engine: Engine | None
    autotuner: Autotuner | None
    engine_fallback: str | None
    advice: RecomputeAdvice | None
    forward_context: Callable[[], AbstractContextManager[Any]]  # the precision's
    heap: Heap
    notices: Notices
    heads: Collection[nn.Module]  # of the chunked loss
    peers: Peers
    gathering: Gathering | None = None
    has_sharded_weights: bool = False
    examine: Callable[[nn.Module, Forward, Args, Kwargs], None] | None = None  # sees each call before any wrapper


class Block:
    def __init__(self, name: str, module: nn.Module, setup: BlockSetup, *, is_added: bool = False) -> None:
        """A block that `is_added` for its memory runs eagerly, and keeps its activations if it cannot be replayed."""
        self.name, self.module, self.is_added, self._setup = name, module, is_added, setup
        engine = EngineUse.IF_FASTER if setup.autotuner else EngineUse.ALWAYS
        engine = engine if setup.engine and not is_added else EngineUse.NEVER
        self.policy = BlockPolicy(setup.recompute or "off", engine=engine, is_optional=is_added)
        self.is_suspended = self.is_walked = self._is_under_compile = False
        self.calls, self.mode = 0, self.policy.recompute
        self.segments: list[Segment] = []  # of a Sequential, if they are blocks within this one
        self.on_entry: Callable[[], object] = bool

        self.slicing = Slicing(module)
        self.is_head = isinstance(module, nn.Linear) and module in setup.heads  # the chunked loss computes it
        self.on_engine = (
            OnEngine(name, module, setup.engine, setup.autotuner, setup.has_budget)
            if setup.engine and not self.is_head
            else None
        )
        self.recompute = Recompute(
            name,
            module,
            is_required=bool(setup.recompute) and not is_added,
            least_bytes=_WORTH_A_REPLAY * (is_added and not setup.has_budget),
            context=self._replaying,
            before_run=bool if setup.has_budget else setup.heap.limit,  # a budget has a thread for that
            peers=setup.peers,
        )
        if self.is_head:
            self.recompute.obstacle = "it is a head, which saves only its input"
        self._checks = FirstStepChecks(name, module, self.recompute, setup.notices)
        wrappers: list[BlockWrapper | None] = [  # from the outside in
            self._gather_weights if setup.gathering else None,
            self._apply_policy,
            cache_deferral(module),
            self._meter if setup.has_budget else None,
            self.slicing,
            self.on_engine,
            self._checks,
            partial(setup.advice.measure, module) if setup.advice else None,
            self._count_kept if setup.has_budget else None,
            self.recompute if setup.replaces_checkpointing else None,
        ]
        self._run: Inner = BlockCall.run
        for wrapper in filter(None, reversed(wrappers)):
            self._run = partial(wrapper, self._run)

    def __call__(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self.is_suspended:
            return forward(*args, **kwargs)
        self.on_entry()
        if self._setup.examine:
            self._setup.examine(self.module, forward, args, kwargs)
        if self.segments:
            forward = partial(run_segments, self.module, self.segments, forward)
        return self._run(BlockCall(forward, args, kwargs), self.policy)

    def start_walk(self, forward: Forward, args: Args, kwargs: Kwargs) -> FirstRun | None:
        """Begins a call that is made layer by layer."""
        if self.is_suspended:
            return None
        self.calls, self.is_walked = self.calls + 1, True
        return self.recompute.start(forward, args, kwargs, replace(self.policy, is_optional=True))

    def set_mode(self, mode: str) -> None:
        """Takes one of recompute's modes, or of `SLICED`."""
        self.mode, slices = mode, SLICED.get(mode, 1)
        self.policy = replace(self.policy, recompute="layer" if slices > 1 else mode, slices=slices)

    def end_step(self) -> None:
        self.policy = replace(self.policy, in_step=False, is_measured=False, guard=None, usage=None, meter=None)

    def begin_step(self) -> None:
        self._checks.begin_step()
        self.recompute.begin_step()
        if self.on_engine:
            self.on_engine.captured.begin_step()
        if self.policy.is_plain != self._is_plain:
            self.policy = replace(self.policy, is_plain=self._is_plain)

    @property
    def when_compiled(self) -> WhenCompiled:
        if self._is_plain and not self._setup.gathering:
            return "bypass"
        return "stop" if self.on_engine and self.on_engine.is_used(self.policy) else "resume"

    def report(self) -> LayerReport:
        policy, engine = self.policy, self._setup.engine
        graphs = self.on_engine.graphs(policy) if self.on_engine else []
        recompute = "off" if self.recompute.obstacle else policy.recompute
        is_sliced = recompute != "off" and policy.slices > 1 and not self.slicing.obstacle
        return LayerReport(
            name=self.name,
            engine=engine.name if engine and any(graph.failure is None for graph in graphs) else "torch",
            ort_operator_share=_share([(graph.operators_on_runtime, graph.operators) for graph in graphs]),
            ort_flop_share=_share([(graph.flops_on_runtime, graph.flops) for graph in graphs]),
            recompute=f"{recompute}, {policy.slices} slices" if is_sliced else recompute,
            fallback="; ".join(self._fallbacks()) or None,
            calls=self.calls,
        )

    @property
    def _is_plain(self) -> bool:
        policy, on_engine = self.policy, self.on_engine
        is_compiled = on_engine and (on_engine.is_used(policy) or on_engine.is_being_timed(policy))
        return not (is_compiled or policy.recompute != "off" or self._setup.has_budget)

    def _gather_weights(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        with self._gathered():
            return inner(call, policy)

    def _apply_policy(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        if policy.is_split:
            with without_own_checkpointing(self.module):
                return call.run()
        # Outside a step lie callbacks and the model summary. With gradients on, also the replay of a user's own
        # checkpointing, which must take the path that its forward took.
        if not (policy.in_step or torch.is_grad_enabled()):
            return call.run()
        self.calls += 1
        self._is_under_compile |= isinstance(call.forward, UnderCompiler)
        if self.recompute.obstacle:
            policy = replace(policy, recompute="off", slices=1)
        if policy.guard:
            could_keep_less = policy.recompute != "layer" and torch.is_grad_enabled() and not is_within_checkpoint()
            if policy.guard.make_room(self.name, could_keep_less=could_keep_less and not self.recompute.obstacle):
                # A new graph would take memory to compile.
                policy = replace(policy, recompute="layer", is_optional=True, engine=EngineUse.NEVER)
        return inner(call, policy)

    def _meter(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        return policy.meter(self, inner, call, policy) if policy.meter else inner(call, policy)

    def _count_kept(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        if not (policy.meter and policy.usage and can_hook_saved_tensors()):
            return inner(call, policy)
        saved = SavedBytes([*self.module.parameters(), *self.module.buffers(), *tensors_in((call.args, call.kwargs))])
        with saved:
            output = inner(call, policy)
        policy.usage.kept += saved.total
        return output

    def _gathered(self) -> AbstractContextManager[None]:
        return self._setup.gathering(self.module) if self._setup.gathering else nullcontext()

    @contextmanager
    def _replaying(self, policy: BlockPolicy) -> Iterator[None]:
        with (
            self._setup.forward_context() if policy.in_step else nullcontext(),
            attributes(policy.meter, is_replaying=True) if policy.meter else nullcontext(),
            self._gathered(),
        ):
            yield

    def _fallbacks(self) -> Iterator[str]:
        if self.recompute.obstacle and (self._setup.recompute not in (None, "off") or not self.is_head):
            yield f"not recomputed, as {self.recompute.obstacle}"
        if self.slicing.obstacle:
            yield f"not sliced, as {self.slicing.obstacle}"
        why_eager = "it is a block only for its memory" if self.is_added else WALKED if self.is_walked else None
        if self.on_engine and (why_eager or self.on_engine.is_used(self.policy) or not self._is_under_compile):
            yield from self.on_engine.fallbacks(self.policy, why_eager)
        elif self.is_head and self._setup.engine:
            yield "all of it, as heads are left to the chunked loss"
        elif self._is_under_compile:
            if self.policy.recompute == "selective":
                yield 'all of it, as your `torch.compile` does not compile under recompute="selective"'
        elif self._setup.engine_fallback:
            yield self._setup.engine_fallback


def _share(parts: list[tuple[int, int]]) -> float:
    return sum(part for part, _ in parts) / (sum(whole for _, whole in parts) or 1)
