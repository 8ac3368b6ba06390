"""Traces one training step on fake tensors: every operator, and what each block saves for the backward pass."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_memopt._compat.torch import FakeTensor, flattened, next_autograd_node, tensors_in
from lightning_memopt.blocks.cuts import NOT_ORDINARY, NoCut, find_cut, is_ordinary
from lightning_memopt.blocks.huggingface import cache_deferral, without_own_checkpointing
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, BlockWrapper
from lightning_memopt.blocks.recompute.walk import WALKED, Start, Walk
from lightning_memopt.blocks.recompute.wrapper import FirstRun
from lightning_memopt.blocks.routing import Args, Forward, Kwargs, routed
from lightning_memopt.blocks.selection import segmented
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.forecast.fake_tensors import FakeTensors
from lightning_memopt.budget.forecast.kernels import Kernels
from lightning_memopt.budget.forecast.recording import Call, Operation, Recorder, Saved
from lightning_memopt.budget.plan import Hardware
from lightning_memopt.device import device_of
from lightning_memopt.engine.fusion import spells_out_gelu
from lightning_memopt.errors import Notices
from lightning_memopt.loss.chunked_loss import ChunkedLoss

Backward = Callable[[Tensor], None]


@dataclass(frozen=True)
class Gradient:
    weight: str
    size: int
    arrival: int  # the number of the next operator


@dataclass
class Trace:
    """Holds a traced step. Autograd keeps nothing in it, so a buffer lives only for as long as the code holds it."""

    operations: list[Operation]
    calls: list[Call]
    saved: list[Saved] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    backward_start: int | None = None
    heads: dict[tuple[int, ...], int] = field(default_factory=dict)  # the chunks of logits, by the weight's shape
    cuts: dict[str, int | str] = field(default_factory=dict)  # a block's rows, or why they cannot be sliced


def trace_step(
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    repeated: Collection[nn.Module],
    step: Callable[[Backward], Tensor | None],
    fakes: FakeTensors,
    hardware: Hardware,
    *,
    guess: bool,
) -> Trace:
    """Traces `step`, which returns the loss or runs the backward pass with its argument. Call it within `fakes`."""
    recorder = Recorder(fakes, guess=guess)
    trace = Trace(recorder.operations, recorder.calls)
    loss = ChunkedLoss(model, repeated, device_of(hardware.device), Notices()) if hardware.chunked_loss else None
    examples: dict[str, Callable[[], int | str]] = {}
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
        for block in {*repeated, *blocks.values()} if hardware.replaces_checkpointing else ():
            stack.enter_context(without_own_checkpointing(block))
        stack.enter_context(segmented(blocks))
        for name, block in blocks.items():
            start = partial(_start_call, recorder, hardware, name)
            if hardware.may_slice and isinstance(block, nn.Sequential):
                stack.enter_context(Walk(block, start).installed())
            if hardware.may_slice:
                stack.enter_context(routed(block, partial(_noting_example, examples, name, block, fakes)))
            stack.enter_context(routed(block, partial(_run_block, start)))
            if deferral := None if hardware.is_plain else cache_deferral(block):
                stack.enter_context(routed(block, partial(_with_cache_aside, deferral)))
            for module in filter(spells_out_gelu, block.modules()) if hardware.engine == "ort" else ():
                stack.enter_context(routed(module, lambda _, args, kwargs: F.gelu(*args, *kwargs.values())))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_dropping(recorder, trace.saved))
        stack.enter_context(recorder)
        with Kernels(hardware, in_block=False), _precision(hardware), _chunking(loss):
            output = step(backward)
        if output is not None:
            backward(output)
    with torch.compiler.set_stance("force_eager"), _precision(hardware):
        trace.cuts = {name: examine() for name, examine in examples.items()}
    if hardware.may_slice:
        trace.cuts |= {call.block: WALKED for call in trace.calls if call.block not in examples}
    trace.heads = loss.chunks() if loss else {}
    return trace


class _Dropped:
    def __init__(self, tensor: Tensor, records: list[Saved]) -> None:
        self.layout, self.records = (tensor.shape, tensor.stride(), tensor.dtype), records


def _dropping(recorder: Recorder, saved: list[Saved]) -> AbstractContextManager[None]:
    """Records what autograd saves, and lets go of it. A checkpoint of the model's own decides for itself."""

    def release(records: list[Saved]) -> None:
        for record in records:
            record.released = len(recorder.operations)

    def pack(tensor: Tensor) -> Any:
        buffers, call = recorder.buffers_of([tensor]), recorder.running
        if call:
            call.saved.update(dict.fromkeys(buffers))
        is_float = type(tensor) is Tensor and tensor.is_floating_point()
        if not (isinstance(tensor, FakeTensor) or is_float) or tensor.layout != torch.strided:
            return tensor  # such as an index, whose values the backward pass may need
        saved.extend(records := [Saved(buffer, call) for buffer in buffers])
        weakref.finalize(dropped := _Dropped(tensor, records), release, records)
        return dropped

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        for record in packed.records:
            record.read = record.read or len(recorder.operations)
        return recorder.unrecorded(*packed.layout)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _noting_example(
    examples: dict[str, Any], name: str, block: nn.Module, fakes: FakeTensors, forward: Forward, args: Any, kwargs: Any
) -> Any:
    """Keeps the shapes of a block's first call. To hold the tensors would make them seem to live longer."""

    def examine() -> int | str:
        if not are_ordinary:
            return NOT_ORDINARY
        with fakes.fakes:
            own = [
                torch.empty(each.shape, dtype=each.dtype) if isinstance(each, _Like) else each for each in likenesses
            ]
        try:
            return find_cut(block, forward, rebuild(own), fakes.fakes, max(SLICED.values())).size
        except NoCut as reason:
            return str(reason)

    if name not in examples:
        leaves, rebuild = flattened((args, kwargs))
        are_ordinary = all(map(is_ordinary, tensors_in(leaves)))
        likenesses = [_Like(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves]
        examples[name] = examine
        del leaves
    return forward(*args, **kwargs)


class _Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _with_cache_aside(deferral: BlockWrapper, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    return deferral(BlockCall.run, BlockCall(forward, args, kwargs), BlockPolicy())


def _run_block(start: Start, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    recording = start(forward, args, kwargs)
    return recording.run(forward, args, kwargs) if recording else forward(*args, **kwargs)


def _start_call(
    recorder: Recorder, hardware: Hardware, name: str, _: Forward, args: Args, kwargs: Kwargs
) -> FirstRun | None:
    if recorder.running:  # one block calls another
        return None
    recorder.calls.append(call := Call(name, recorder.buffers_of(tensors_in((args, kwargs)))))
    first_node = next_autograd_node()

    def run(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        recorder.running = call
        try:
            with Kernels(hardware, in_block=True):
                return forward(*args, **kwargs)
        finally:
            recorder.running, call.nodes = None, range(first_node, next_autograd_node())

    return FirstRun(run, lambda _: None, lambda: None)


@contextmanager
def _precision(hardware: Hardware) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(hardware.dtype or default)
    try:
        # A captured graph casts its own weights, and does not cache them.
        caches = hardware.caches_casts and not hardware.is_captured
        with torch.autocast("cpu", torch.bfloat16, enabled=hardware.is_mixed, cache_enabled=caches):
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def _chunking(loss: ChunkedLoss | None) -> Iterator[None]:
    with ExitStack() as stack:
        if loss:
            loss.limit_pieces(None)
            stack.enter_context(loss.installed())
            stack.enter_context(loss.step(training=False))  # in training it would warn, as the real step will
        yield
