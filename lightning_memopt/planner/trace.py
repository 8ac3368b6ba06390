"""Traces one training step on fake tensors: every operator, and what each block saves for the backward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_memopt._compat.torch import FakeTensor, next_autograd_node, tensors_in
from lightning_memopt._notices import Notices
from lightning_memopt._saved_tensors import is_within_checkpoint
from lightning_memopt.blocks.checkpointing import without_own_checkpointing
from lightning_memopt.blocks.forward import Forward, cache_deferral, routed
from lightning_memopt.engine.fusion import spells_out_gelu
from lightning_memopt.loss.chunked_loss import ChunkedLoss
from lightning_memopt.planner.fake_tensors import FakeTensors
from lightning_memopt.planner.kernels import Kernels
from lightning_memopt.planner.recording import Call, Operation, Recorder
from lightning_memopt.planner.setting import Setting

Backward = Callable[[Tensor], None]


@dataclass(frozen=True)
class Gradient:
    weight: str
    size: int
    arrival: int  # the number of the next operator


@dataclass
class Trace:
    """Holds a traced step. Blocks save nothing in it, so their results live as long as under `recompute="layer"`."""

    operations: list[Operation]
    calls: list[Call]
    gradients: list[Gradient] = field(default_factory=list)
    backward_start: int | None = None
    heads: list[tuple[int, ...]] = field(default_factory=list)  # the shapes of the weights whose loss was chunked


def trace_step(
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    step: Callable[[Backward], Tensor | None],
    fakes: FakeTensors,
    setting: Setting,
    *,
    guess: bool,
) -> Trace:
    """Traces `step`, which returns the loss or runs the backward pass with its argument. Call it within `fakes`."""
    recorder = Recorder(fakes, guess=guess)
    trace = Trace(recorder.operations, recorder.calls)
    loss = ChunkedLoss(model, blocks.values(), Notices()) if setting.chunked_loss else None
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def take_gradient(name: str, weight: Tensor) -> None:
        trace.gradients.append(Gradient(name, weight.nbytes, len(trace.operations)))
        weight.grad = None  # how long it stays depends on the plan

    def backward(value: Tensor, *args: Any, **kwargs: Any) -> None:
        trace.backward_start = trace.backward_start or len(trace.operations)
        # Naming the inputs keeps the pass away from any real weight that a closure holds.
        value.backward(*args, **kwargs | {"inputs": [weight for weight in trained.values() if weight.requires_grad]})

    with ExitStack() as stack:
        for name, weight in trained.items():
            weight.register_post_accumulate_grad_hook(partial(take_gradient, name))
        for name, block in blocks.items():
            if setting.replaces_checkpointing:
                stack.enter_context(without_own_checkpointing(block))
            stack.enter_context(routed(block, partial(_run_block, recorder, setting, name)))
            if deferral := None if setting.is_plain else cache_deferral(block):
                stack.enter_context(routed(block, partial(_with_cache_aside, deferral)))
            for module in filter(spells_out_gelu, block.modules()) if setting.engine == "ort" else ():
                stack.enter_context(routed(module, lambda _, args, kwargs: F.gelu(*args, *kwargs.values())))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(recorder)
        with Kernels(setting, in_block=False), _precision(setting), _chunking(loss):
            output = step(backward)
        if output is not None:
            backward(output)
    trace.heads = loss.chunked_shapes() if loss else []
    return trace


def _with_cache_aside(deferral: Any, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return forward(*args, **kwargs)

    return deferral(call, call, args, kwargs)


def _run_block(
    recorder: Recorder, setting: Setting, name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if recorder.running:  # one block calls another
        return forward(*args, **kwargs)
    call = recorder.running = Call(name, recorder.buffers_of(tensors_in((args, kwargs))))
    recorder.calls.append(call)

    def pack(tensor: Tensor) -> Any:
        call.saved.update(dict.fromkeys(recorder.buffers_of([tensor])))
        if isinstance(tensor, FakeTensor) or tensor.is_floating_point():
            return tensor.shape, tensor.stride(), tensor.dtype
        return tensor  # an index, whose values the backward pass may need

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else recorder.unrecorded(*packed)

    first_node = next_autograd_node()
    try:
        with ExitStack() as stack:
            stack.enter_context(Kernels(setting, in_block=True))
            if not is_within_checkpoint():  # the model's own, which then decides what is kept
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
            return forward(*args, **kwargs)
    finally:
        recorder.running, call.nodes = None, range(first_node, next_autograd_node())


@contextmanager
def _precision(setting: Setting) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(setting.dtype or default)
    try:
        # A captured graph casts its own weights, and does not cache them.
        caches = setting.caches_casts and not setting.is_captured
        with torch.autocast("cpu", torch.bfloat16, enabled=setting.is_mixed, cache_enabled=caches):
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def _chunking(loss: ChunkedLoss | None) -> Iterator[None]:
    with ExitStack() as stack:
        if loss:
            stack.enter_context(loss.installed())
            stack.enter_context(loss.step(training=False))  # in training it would warn, as the real step will
        yield
