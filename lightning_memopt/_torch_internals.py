"""Every private PyTorch API that the package uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._utils import _rebuild_tensor_v3 as rebuild_tensor
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensor", "OpOverload", "TorchDispatchMode", "rebuild_tensor"]

Boxed = Callable[[list[Any]], Any]  # empties its argument list, so that a saved activation is freed at its last use

UNLIMITED = 1 << 30
MODULE_FIELDS = frozenset(vars(nn.Module()))
FORWARD_HOOK_FIELDS = ("_forward_hooks", "_forward_pre_hooks")


# Tensors and modules


class TensorWithoutData(Tensor):
    """A base for tensors that compute in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def described_by(cls, shape: torch.Size, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    @classmethod
    def laid_out_as(cls, layout: Tensor, device: torch.device) -> Any:
        where = (layout.stride(), layout.storage_offset())
        return Tensor._make_wrapper_subclass(cls, layout.shape, *where, dtype=layout.dtype, device=device)

    @staticmethod
    def without_torch_function() -> AbstractContextManager[Any]:
        return torch._C.DisableTorchFunctionSubclass()

    def on_meta(self) -> Tensor:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        flat = torch.empty(self.storage_offset() + max(extent, 0), dtype=self.dtype, device="meta")
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def adopt_data(self, values: Tensor) -> None:
        """From within `__torch_dispatch__`. Under `as_ordinary_tensors` the two are then the same."""
        with as_ordinary_tensors():
            self.set_(values.untyped_storage(), values.storage_offset(), values.shape, values.stride())


def as_ordinary_tensors() -> AbstractContextManager[Any]:
    """Operators do not call `__torch_dispatch__`."""
    return torch._C._DisableTorchDispatch()


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def version_of(tensor: Tensor) -> int:
    """A counter that in-place operators raise."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def active_saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_within_function_transform() -> bool:
    """Such as `torch.func.grad` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def written_arguments(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not operator._schema.is_mutable:
        return []
    return tensors_in(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(operator._schema.arguments)
            if argument.is_write
        ]
    )


def named_argument(operator: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The value of an argument however it was passed, or None."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False), **kwargs).get(name)


def is_mutating(operator: OpOverload) -> bool:
    return operator._schema.is_mutable


def detach_optimizer_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Gives a shallow copy of an optimizer empty hook tables of its own."""
    for name, table in list(vars(optimizer).items()):
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            setattr(optimizer, name, type(table)())


# Tracing a step


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """Within it new tensors have no data, and neither has whatever is later computed from them."""
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):  # an extension would read address 0
        return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def needs_values_errors() -> tuple[type[Exception], ...]:
    return fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


def next_autograd_node() -> int:
    """Nodes are numbered in the order in which the forward makes them."""
    return torch.autograd._get_sequence_nr()


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


# Capture. Dynamo takes over a second to import, which the checkpoint commands are spared.


def capture_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def capture_restart() -> type[Exception]:
    """Dynamo's signal to itself, which a backend must let through."""
    return torch._dynamo.exc.RestartAnalysis


@contextmanager
def capture_settings(*, whole: bool) -> Iterator[None]:
    """What Dynamo and AOTAutograd need to keep eager semantics. `whole` lets capture errors through."""
    dynamo, functorch, shapes = _capture_patches(whole)
    with dynamo, functorch, shapes:
        yield


@cache  # each patch makes a class, and a context variable that is never freed
def _capture_patches(whole: bool) -> tuple[Any, Any, Any]:
    return (
        torch._dynamo.config.patch(
            # The engine has its own limit, which it reports; Dynamo's would fall back in silence.
            accumulated_recompile_limit=UNLIMITED,
            optimize_ddp=False,
            skip_nnmodule_hook_guards=False,
            specialize_float=True,
            suppress_errors=not whole,
        ),
        functorch_config.patch(
            backward_pass_autocast="off",
            donated_buffer=False,  # for retain_graph
            enable_autograd_cache=False,
            force_non_lazy_backward_lowering=True,  # these settings are gone by the first backward
            recompute_views=True,  # a saved view of a weight would keep it gathered under ZeRO-3
        ),
        # Sizes that happen to be equal must not share a symbol, or a replay could pick another graph.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    )


def compile_forward_and_backward(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    compile_forward: Callable[[fx.GraphModule, int], Boxed],
    compile_other: Callable[[fx.GraphModule], Boxed],
    *,
    selective: bool,
) -> Callable[..., Any]:
    """Derives ATen graphs for both directions, and compiles each.

    `compile_forward` is also told how many results come before those that are saved for the backward pass.
    `compile_other` gets that pass, or a forward that has none.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition

    def marked(compiled: Boxed) -> Boxed:
        run = partial(compiled)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    compilers = {
        "fw_compiler": lambda module, _: marked(
            compile_forward(module, TracingContext.get().fw_metadata.num_forward_returns)  # type: ignore[union-attr]
        ),
        "bw_compiler": lambda module, _: marked(compile_other(module)),
        "inference_compiler": lambda module, _: marked(compile_other(module)),
    }
    partition = min_cut_rematerialization_partition if selective else default_partition
    # These bans assume that recomputing is worthwhile only where a compiler can fuse it away.
    with functorch_config.patch(
        ban_recompute_long_fusible_chains=False,
        ban_recompute_materialized_backward=False,
        ban_recompute_used_far_apart=False,
    ):
        return _retainable(aot_autograd(**compilers, partition_fn=partition)(graph, inputs))


def boxed(root: fx.GraphModule, graph: fx.Graph) -> Boxed:
    graph.set_codegen(fx.graph._BoxedCodeGen())
    return fx.GraphModule(root, graph).forward


def compile_with_inductor(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    settings = {"fallback_random": True, "emulate_precision_casts": True}
    return _retainable(compile_fx(graph, inputs, config_patches=settings))


def _retainable(compiled: Any) -> Callable[..., Any]:
    """The backward reads `donated_buffer` again, when our setting is gone, and takes an unset list for a full one."""
    if metadata := TracingContext.get().fw_metadata:
        metadata.bw_donated_idxs = []
    return compiled


# Process groups


def broadcast_together(tensors: list[Tensor]) -> None:
    """Overwrites `tensors` with rank 0's, as DDP does its buffers."""
    dist._broadcast_coalesced(dist.distributed_c10d._get_default_group(), tensors, 1 << 26, 0)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def sever_process_groups() -> None:
    """Makes the collectives that other ranks have pending with this one fail."""
    for group in list(dist.distributed_c10d._world.pg_map):
        if dist.get_backend(group) != "gloo":
            group.abort()
        elif group.size() > 1:
            # Gloo has no abort, but it closes all of a group's connections when a receive times out.
            with suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                group.recv([torch.zeros(1)], peer, UNLIMITED).wait(timedelta(milliseconds=1))
