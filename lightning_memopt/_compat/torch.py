"""PyTorch's private APIs, and the public ones that differ between its releases."""

import copy
import importlib
import inspect
import logging
import math
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend

from lightning_memopt._compat import Feature, private
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.errors import MemOptWarning

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload = private("torch._ops:OpOverload")
    FakeTensor = private("torch._subclasses.fake_tensor:FakeTensor")
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
rebuild_tensor = private("torch._utils:_rebuild_tensor_v3")
_tree_leaves = private("torch.utils._pytree:tree_leaves")
_tree_flatten = private("torch.utils._pytree:tree_flatten")

__all__ = ["FakeTensor", "OpOverload", "TorchDispatchMode", "rebuild_tensor"]

# What Dynamo and AOTAutograd need to keep eager semantics.
_CAPTURE_SETTINGS: dict[str, dict[str, Any]] = {
    "torch._dynamo.config": {
        # The engine has its own limit, which it reports; Dynamo's would fall back in silence.
        "accumulated_recompile_limit": 1 << 30,
        "recompile_limit": 1 << 30,
        "optimize_ddp": False,
        "skip_nnmodule_hook_guards": False,
        "specialize_float": True,
    },
    "torch._functorch.config": {
        "backward_pass_autocast": "off",
        "donated_buffer": False,  # for retain_graph
        "enable_autograd_cache": False,
        "force_non_lazy_backward_lowering": True,  # these settings are gone by the first backward
        "recompute_views": True,  # a saved view of a weight would keep it gathered under ZeRO-3
    },
    # Sizes that happen to be equal must not share a symbol, or a replay could pick another graph.
    "torch.fx.experimental._config": {"use_duck_shape": False},
}
# These bans assume that recomputing is worthwhile only where a compiler can fuse it away.
_RECOMPUTE_BANS = ("long_fusible_chains", "materialized_backward", "used_far_apart")

_DISPATCH = (
    "torch._ops:OpOverload",
    "torch:ops.aten.mm.default._schema",
    "torch.utils._python_dispatch:TorchDispatchMode",
)
_SAVED_TENSORS = (
    "torch:Tensor._version",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch.utils._pytree:tree_leaves",
)
_SECOND_RUN = (
    *_DISPATCH,
    *_SAVED_TENSORS,
    "torch:_C.DisableTorchFunction",
    "torch:_C._DisableAutocast",
    "torch:_C._DisableTorchDispatch",
    "torch:_C._are_functorch_transforms_active",
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    "torch:_C._autograd.SavedTensor.data",
    "torch:_C._current_autograd_node",
    "torch:autograd.Variable._execution_engine",
    "torch:autograd._unsafe_preserve_version_counter",
    "torch.autograd.forward_ad:_current_level",
    "torch:autograd._get_sequence_nr",
    "torch.nn.attention:_cur_sdpa_kernel_backends",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_pre_hooks",
)
_CAPTURE = (
    *_SECOND_RUN,
    *(f"{module}:{name}" for module, settings in _CAPTURE_SETTINGS.items() for name in settings),
    "torch._dynamo.config:suppress_errors",
    "torch._dynamo.exc:RestartAnalysis",
    "torch._dynamo.exc:TorchDynamoException",
    "torch._guards:TracingContext",
    "torch.utils.checkpoint:_StopRecomputationError",
    "torch:_C._autograd._saved_tensors_hooks_enable",
    "torch:_C._autograd._saved_tensors_hooks_is_enabled",
    "torch:_C._set_grad_enabled",
)

ONNX_RUNTIME = Feature(
    'engine="ort"',
    (
        *_CAPTURE,
        *(f"torch._functorch.config:ban_recompute_{ban}" for ban in _RECOMPUTE_BANS),
        "torch._dynamo:maybe_mark_dynamic",
        "torch._dynamo.backends.common:aot_autograd",
        "torch._functorch.partitioners:default_partition",
        "torch._functorch.partitioners:min_cut_rematerialization_partition",
        "torch.fx.graph:_BoxedCodeGen",
        "torch:Tensor._is_zerotensor",
        "torch:_C._has_storage",
        "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    ),
)
INDUCTOR = Feature('engine="inductor"', (*_CAPTURE, "torch._inductor.compile_fx:compile_fx"))
RECOMPUTE = Feature("`recompute`", _SECOND_RUN)
CHUNKED_LOSS = Feature(
    "`chunked_loss`",
    (
        *_DISPATCH,
        *_SAVED_TENSORS,
        "torch:Tensor._make_wrapper_subclass",
        "torch:_C._set_throw_on_mutable_data_ptr",
        "torch:autograd._get_sequence_nr",
        "torch:_C._current_autograd_node",
        "torch:_C._len_torch_function_stack",
        "torch:_C._pop_torch_function_stack",
        "torch:_C._push_on_torch_function_stack",
        "torch:_C.DisableTorchFunctionSubclass",
        "torch:_C._DisableTorchDispatch",
        "torch:_C._are_functorch_transforms_active",
        "torch:_C._disabled_torch_function_impl",
    ),
)
PLANNER = Feature(
    "`memory_budget`",
    (
        *RECOMPUTE.needs,
        "torch.optim.optimizer:_global_optimizer_post_hooks",
        "torch.optim.optimizer:_global_optimizer_pre_hooks",
        "torch._functorch.config:fake_tensor_allow_unsafe_data_ptr_access",
        "torch._subclasses.fake_tensor:DataDependentOutputException",
        "torch._subclasses.fake_tensor:DynamicOutputShapeException",
        "torch._subclasses.fake_tensor:FakeTensor",
        "torch._subclasses.fake_tensor:FakeTensorMode",
        "torch.utils._pytree:tree_flatten",
        "torch:_C._storage_Use_Count",
        "torch:_foreach_norm",
        "torch:nn.parallel.DistributedDataParallel._remove_autograd_hooks",
        "torch:UntypedStorage._cdata",
    ),
)
SHARDING = Feature(
    "Sharding a model",
    (
        *_DISPATCH,
        *_SAVED_TENSORS,
        "torch._guards:CompileContext",
        "torch:_C._current_autograd_node",
        "torch:Tensor._base",
        "torch:Tensor._make_subclass",
        "torch:UntypedStorage._cdata",
        "torch:_C._storage_Use_Count",
        "torch:_C.DisableTorchFunctionSubclass",
        "torch:_C._DisableTorchDispatch",
        "torch:_C._disabled_torch_function_impl",
        "torch.distributed:_broadcast_coalesced",
    ),
)
FSDP = Feature(
    'zero_backend="torch"',
    (
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward",
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._lazy_init",
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_post_backward_final_callback",
    ),
)
SEVERAL_DEVICES = Feature(
    "Training on several devices",
    (
        "torch:_C._distributed_c10d.Backend._get_sequence_number_for_group",
        "torch.distributed:ProcessGroup._device_types",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed.distributed_c10d:_get_default_store",
        "torch.distributed.distributed_c10d:_world.pg_map",
    ),
)
STORAGES = Feature(
    "Saving in the background",
    ("torch:TypedStorage._pickle_storage_type", "torch:TypedStorage._size", "torch:FloatStorage._dtype"),
)
_USERS_COMPILE = Feature(
    "Recomputing a block under your own `torch.compile`",
    ("torch:_C._dynamo.eval_frame.get_eval_frame_callback", "torch:_C._dynamo.eval_frame.set_eval_frame"),
)
_INLINING = Feature(
    "Tracing our function modes under your own `torch.compile`",
    tuple(
        f"torch:_C._dynamo.eval_frame.{name}"
        for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    ),
)

_Function = TypeVar("_Function", bound=Callable[..., Any])
Boxed = Callable[[list[Any]], Any]  # empties its argument list, so that a saved activation is freed at its last use

_UNUSED_TAG = 1 << 30
MODULE_FIELDS = frozenset(vars(nn.Module()))
FORWARD_HOOK_FIELDS = ("_forward_hooks", "_forward_pre_hooks")
HOOK_OPTION_FIELDS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")


# Tensors and modules


class TensorWithoutData(Tensor):
    """A base for tensors that compute in `__torch_dispatch__`."""

    __torch_function__ = private("torch:_C._disabled_torch_function_impl")

    @classmethod
    def described_by(cls, shape: torch.Size, dtype: torch.dtype) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    @classmethod
    def laid_out_as(cls, layout: Tensor, device: torch.device) -> Any:
        where = (layout.stride(), layout.storage_offset())
        tensor = Tensor._make_wrapper_subclass(cls, layout.shape, *where, dtype=layout.dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # or native code would get a null pointer
        return tensor

    @classmethod
    def backed_by(cls, values: Tensor) -> Any:
        """Only what bypasses the dispatcher reads `values`."""
        return Tensor._make_subclass(cls, values)

    def take_data(self, values: Any) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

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
    return [leaf for leaf in _tree_leaves(tree) if isinstance(leaf, Tensor)]


def flattened(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Returns the leaves of nested containers, and a function that puts others in their places."""
    leaves, structure = _tree_flatten(tree)
    return leaves, structure.unflatten


def users_of(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors lie in a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def empty_host_cache() -> None:
    """Unpins the blocks that are free."""
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def saved_by_node(node: Any) -> list[Any]:
    """Returns the tensors that an autograd node has saved, or what hooks gave it instead, without unpacking any."""
    with suppress(RuntimeError):  # a backward pass has freed them
        entries = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
        return [saved.data for saved in _tree_leaves(entries)]
    return []


def has_plain_memory(tensor: Tensor) -> bool:
    """Returns whether `data_ptr` leads to the values, as it does not under `vmap` or for a subclass."""
    is_strided = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def has_live_workers(loader: object) -> bool:
    """Tells whether a DataLoader has started its persistent workers."""
    return bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None


def drop_workers(loader: Any) -> None:
    """The next pass over a DataLoader starts new ones."""
    loader._iterator = None


def norms_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 1)


def version_of(tensor: Tensor) -> int:
    """A counter that in-place operators raise."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def active_saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_storage(storage: Any) -> tuple[torch.UntypedStorage, type, int]:
    """Returns the bytes of a storage that is being pickled, and the class and the length that `torch.save` notes."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, storage.nbytes()
    return storage._untyped_storage, getattr(torch, storage._pickle_storage_type()), storage._size()


def loaded_storage(storage: torch.UntypedStorage, kind: Any) -> Any:
    """Is the reverse of `saved_storage`."""
    dtype = torch.uint8 if kind is torch.UntypedStorage else kind._dtype
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def dcp_place(file: str, offset: int, length: int) -> Any:
    """Returns DCP's note of where a chunk lies."""
    return private("torch.distributed.checkpoint.filesystem:_StorageInfo")(file, offset, length)


def storage_id(tensor: Tensor) -> int:
    """Returns a number that tensors have in common if they share memory, or 0 for a tensor without plain memory."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def keeping_versions(tensors: Sequence[Tensor]) -> AbstractContextManager[Any]:
    """Autograd does not learn of writes to `tensors` within this context, so the caller must undo them."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(each for each in tensors if not each.is_inference()))


@contextmanager
def unobserved() -> Iterator[None]:
    """Within this context operators reach no mode, tensor subclass or autocast, and record no gradient."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():  # noqa: SIM117
        with torch.no_grad():
            yield


def is_end_of_replay(error: BaseException) -> bool:
    """`torch.utils.checkpoint` ends a replay with an exception, once it has every tensor."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def is_graph_retained() -> bool:
    """Whether the running backward pass leaves the saved tensors for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_custom_backward() -> bool:
    """Whether an `autograd.Function`, such as a compiled graph, is computing gradients, and not recomputing."""
    return not torch.is_grad_enabled() and isinstance(
        torch._C._current_autograd_node(), torch.autograd.function.FunctionCtx
    )


def running_backward() -> str | None:
    """Returns the name of the autograd node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node.name()


def after_backward(callback: Callable[[], None]) -> None:
    """Call it during a backward pass, which then ends with `callback`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_within_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def forward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """Returns the tables of the hooks that run around these modules' forwards, the global ones included."""
    everywhere = torch.nn.modules.module
    own = [vars(module)[name] for module in modules for name in FORWARD_HOOK_FIELDS]
    return [*own, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]


def is_within_function_transform() -> bool:
    """Such as `torch.func.grad` or `vmap`."""
    return torch._C._are_functorch_transforms_active()


def uncompiled(module: Any) -> Any:
    """Returns the module inside a `torch.compile` wrapper, and anything else as it is."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not module or getattr(module, "_compiled_call_impl", None) is not None


@contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """Takes a function mode off the stack, wherever it lies there."""

    def replace_stack(change: Callable[[list[Any]], list[Any]]) -> list[Any]:
        stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
        for each in change(stack):
            torch._C._push_on_torch_function_stack(each)
        return stack

    before = replace_stack(lambda stack: [each for each in stack if each is not mode])
    try:
        yield
    finally:
        replace_stack(lambda _: before)


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def weight_table(module: nn.Module) -> dict[str, Any]:
    return vars(module)["_parameters"]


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


def argument_names(operator: OpOverload) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def named_argument(operator: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The value of an argument however it was passed, or its default, or None."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return (defaults | dict(zip(defaults, args, strict=False), **kwargs)).get(name)


def is_mutating(operator: OpOverload) -> bool:
    return operator._schema.is_mutable


def fused_attention_operators() -> set[OpOverload]:
    names = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    packets = (getattr(torch.ops.aten, f"_scaled_dot_product_{name}", None) for name in names)
    return {packet.default for packet in packets if packet}


def attention_kernels() -> list[SDPBackend]:
    """Returns those that are allowed, in the order in which they are tried."""
    return torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)


def allows_tf32() -> tuple[bool, bool]:
    """Returns whether CUDA may use TF32 for matrix products, and for convolutions."""
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32"


def detach_optimizer_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Gives a shallow copy of an optimizer empty hook tables of its own."""
    for name, table in list(vars(optimizer).items()):
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            setattr(optimizer, name, type(table)())


def detach_reducer(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Its hooks on the weights would otherwise stay for as long as anything refers to it."""
    wrapper._remove_autograd_hooks()


def has_users_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    everywhere = _module("torch.optim.optimizer")
    tables = [table for name, table in vars(optimizer).items() if name.startswith("_optimizer_step_")]
    tables += [everywhere._global_optimizer_pre_hooks, everywhere._global_optimizer_post_hooks]
    authors = (str(getattr(hook, "__module__", "")) for table in tables for hook in table.values())
    return any(not author.startswith("lightning_memopt.") for author in authors)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Leaves out the hooks that are registered for all optimizers too."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


# Tracing a step


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """Within it new tensors have no data, and neither has whatever is later computed from them."""
    from torch._subclasses import fake_tensor

    # An extension would read address 0.
    with _configured("torch._functorch.config", fake_tensor_allow_unsafe_data_ptr_access=False):
        return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def without_fake_tracebacks() -> AbstractContextManager[None]:
    """A fake tensor logs a traceback for each error, also for one that its caller expects."""
    return attributes(logging.getLogger("torch._subclasses.fake_tensor"), disabled=True)


def needs_values_errors() -> tuple[type[Exception], ...]:
    from torch._subclasses import fake_tensor

    return fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of a `torch.nn.functional` function that skips `__torch_function__`, but not in its calls."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def next_autograd_node() -> int:
    """Nodes are numbered in the order in which the forward makes them."""
    return torch.autograd._get_sequence_nr()


def autograd_node_number(node: Any) -> int:
    return node._sequence_nr()


def result_bytes(node: Any) -> int:
    """Returns the size of the first result of the operator that made an autograd node."""
    first = node._input_metadata[0]
    return 0 if first.is_nested_tensor else math.prod(first.shape) * first.dtype.itemsize


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


# Capture. Dynamo takes over a second to import, which the checkpoint commands are spared.


def capture_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def capture_restart() -> type[Exception]:
    """Dynamo's signal to itself, which a backend must let through."""
    return torch._dynamo.exc.RestartAnalysis


def captured(backend: Callable[..., Any], *, whole: bool, is_static: bool) -> Callable[..., Any]:
    """Returns `run(function, args, kwargs)`, which compiles for `backend`. `whole` lets capture errors through.

    All sizes are symbolic, or if it `is_static` only the first of each tensor among the arguments.
    """

    def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps its graphs, and its verdicts on what it cannot trace, with a code object.
    call.__code__ = call.__code__.replace()
    isolated = (
        {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
    )
    compiled = torch.compile(call, backend=backend, fullgraph=whole, dynamic=not is_static, **isolated)  # type: ignore[call-overload]

    def run(*arguments: Any) -> Any:
        with ExitStack() as stack:
            for module, settings in _CAPTURE_SETTINGS.items():
                stack.enter_context(_configured(module, **settings))
            stack.enter_context(_configured("torch._dynamo.config", suppress_errors=not whole))
            stack.enter_context(_keeping_hooks_allowed())
            for tensor in tensors_in(arguments[1:]) if is_static else ():
                stack.enter_context(_with_symbolic_batch(tensor))
            return compiled(*arguments)

    return run


@contextmanager
def _with_symbolic_batch(tensor: Tensor) -> Iterator[None]:
    """Dynamo's marks are attributes of the user's tensor, so they are taken off again."""
    before = set(vars(tensor))
    if tensor.ndim:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    try:
        yield
    finally:
        for name in vars(tensor).keys() - before:
            if "dynamo" in name or "dim_marking" in name:
                delattr(tensor, name)


@contextmanager
def _keeping_hooks_allowed() -> Iterator[None]:
    """A capture that fails at `torch.func.grad` leaves saved-tensor hooks disabled for the whole process."""
    were_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if were_allowed:
            torch._C._autograd._saved_tensors_hooks_enable()


def eager_copy(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy of Dynamo's graph that has eager PyTorch's gradients.

    As traced, a checkpoint would draw new random numbers in its replay, and the backward of a custom autograd
    function would have no derivative.
    """
    duplicate = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in list(duplicate.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(duplicate, name, eager_copy(child))
    for node in duplicate.graph.nodes:
        if (name := getattr(node.target, "__name__", "")) == "tag_activation_checkpoint":
            node.op, node.target, node.args, node.kwargs = "call_module", node.args[0].target, node.args[1:], {}
        elif name == "autograd_function_apply":
            backward: Any = duplicate.get_submodule(node.args[1].target)
            for switch in backward.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
                backward.graph.erase_node(switch)
            backward.recompile()
    duplicate.recompile()
    return duplicate


_module = cache(importlib.import_module)


@contextmanager
def _configured(module: str, **settings: Any) -> Iterator[None]:
    """PyTorch's `config.patch` makes a class on each call, and before 2.13 one cannot be entered twice."""
    config = _module(module)
    previous = {name: getattr(config, name) for name in settings}
    for name, value in settings.items():
        setattr(config, name, value)
    try:
        yield
    finally:
        for name, value in previous.items():
            setattr(config, name, value)


@dataclass(frozen=True)
class UnderCompiler:
    """Calls `function` under a `torch.compile` that was active earlier, with that one's backend and graphs."""

    compiler: Any
    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
        previous = set_compiler(self.compiler)
        try:
            return self.function(*args, **kwargs)
        finally:
            set_compiler(previous)


def with_graph_break(route: Callable[..., Any], function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """Returns a call of `route(function, args, kwargs)` for code under `torch.compile`.

    That `torch.compile` skips the route, and compiles `function` whenever the route calls it, even later on.
    """
    obstacle = _USERS_COMPILE.obstacle()

    @torch.compiler.disable
    def run(compiler: Any, args: Any, kwargs: Any) -> Any:
        if obstacle:
            warnings.warn(f"{obstacle}. The blocks run eagerly.", MemOptWarning, stacklevel=2)
        return route(UnderCompiler(compiler, function) if compiler else function, args, kwargs)

    def enter(args: Any, kwargs: Any) -> Any:
        return run(None if obstacle else torch._C._dynamo.eval_frame.get_eval_frame_callback(), args, kwargs)

    return torch.compiler.disable(enter, recursive=False)


def is_being_compiled() -> bool:
    """Whether Dynamo itself is the caller. `torch.compiler.is_compiling` says so only in the newest releases."""
    return torch._guards.CompileContext.try_get() is not None


def only_inlined(handler: _Function) -> _Function:
    """For a `__torch_function__`. Dynamo may trace it within a graph, but leaves it alone when eager code calls it.

    As a frame of its own it would be compiled for one attribute, such as `ndim`, and give that for `dtype` too.
    """
    if _INLINING.obstacle():
        return torch.compiler.disable(handler)
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(handler.__code__, frames._FrameExecStrategy(skip, skip))
    return handler


def size_hint(size: Any) -> int:
    """Returns the value that a symbolic size had at capture, without a guard on it."""
    shapes = _module("torch.fx.experimental.symbolic_shapes")
    if hasattr(shapes, "optimization_hint"):
        return shapes.optimization_hint(size)
    return shapes.hint_int(size, fallback=8192)


def uses_flex_attention(graph: fx.GraphModule) -> bool:
    return any(getattr(node.target, "__name__", None) == "flex_attention" for node in graph.graph.nodes)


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
    from torch._guards import TracingContext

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
    with _configured("torch._functorch.config", **{f"ban_recompute_{ban}": False for ban in _RECOMPUTE_BANS}):
        return _retainable(aot_autograd(**compilers, partition_fn=partition)(graph, inputs))


def intercept_compiled_backward(node: Any, intercept: Callable[[Callable[[], Any]], Any]) -> None:
    """Makes the compiled node at or behind `node` call `intercept(backward)`, which may return None for no gradients.

    AOTAutograd makes a class for each graph that it compiles, so no other graph is touched.
    """
    while not hasattr(node, "_forward_cls"):  # a view of a result
        node = node.next_functions[0][0]
    node.intercept, function = intercept, node._forward_cls
    if not hasattr(function, "compiled_backward"):

        def backward(ctx: Any, *gradients: Any) -> Any:
            compiled = partial(function.compiled_backward, ctx, *gradients)
            found = ctx.intercept(compiled) if hasattr(ctx, "intercept") else compiled()
            return (None,) * len(ctx.needs_input_grad) if found is None else found

        function.compiled_backward, function.backward = staticmethod(function.backward), staticmethod(backward)


def boxed(root: fx.GraphModule, graph: fx.Graph) -> Boxed:
    graph.set_codegen(fx.graph._BoxedCodeGen())
    return fx.GraphModule(root, graph).forward


def compile_with_inductor(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    settings = {"fallback_random": True, "emulate_precision_casts": True}
    return _retainable(compile_fx(graph, inputs, config_patches=settings))


def _retainable(compiled: Any) -> Callable[..., Any]:
    """The backward reads `donated_buffer` again, when our setting is gone, and takes an unset list for a full one."""
    from torch._guards import TracingContext

    if metadata := TracingContext.get().fw_metadata:
        metadata.bw_donated_idxs = []
    return compiled


# FSDP2, whose hooks would call these if it wrapped the modules that run


def initialize_fsdp(root: Any) -> None:
    """Gives the groups below `root` their shared streams."""
    root._get_fsdp_state()._lazy_init()


def start_fsdp_reduction(module: Any) -> None:
    """Reduce-scatters the gradients of the module's unsharded parameters."""
    module._get_fsdp_state()._fsdp_param_group.post_backward()


def fsdp_shards(module: Any) -> list[list[Tensor]]:
    """Returns, for each of the module's parameters, the tensors through which FSDP2 refers to its shard."""
    parameters = module._get_fsdp_state()._fsdp_param_group.fsdp_params
    return [[each._sharded_param_data, each.sharded_param._local_tensor] for each in parameters]


def with_local_tensor(like: Any, local: Tensor) -> Tensor:
    """Returns a DTensor that is sharded as `like`. `from_local` would move `local` to the mesh's device."""
    return type(like)(local, like._spec, requires_grad=False)


def pin_fsdp_shards(module: Any, storages: Sequence[torch.UntypedStorage]) -> None:
    """Moves the module's offloaded shards to pinned `storages`, and has FSDP2 offload gradients without waiting."""
    parameters = module._get_fsdp_state()._fsdp_param_group.fsdp_params
    for parameter, sharing, storage in zip(parameters, fsdp_shards(module), storages, strict=True):
        storage.copy_(sharing[0].untyped_storage())
        for tensor in (*sharing, *map(base_of, sharing)):
            tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        parameter.pin_memory = True


def take_memory(tensor: Tensor) -> Tensor:
    """Returns the values in a storage of their own. Where PyTorch allows, they move there without a copy."""
    taken = tensor.new_empty(0)
    if not (swap := getattr(taken.untyped_storage(), "_swap_data_ptr_", None)):
        return tensor.clone()
    swap(tensor.untyped_storage())
    return taken.set_(taken.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def finish_fsdp_reductions(root: Any) -> None:
    root._get_fsdp_state()._root_post_backward_final_callback()


# Process groups


def broadcast_together(tensors: list[Tensor]) -> None:
    """Overwrites `tensors` with rank 0's, as DDP does its buffers."""
    assert dist.group.WORLD is not None
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 1 << 26, 0)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def all_gather_into(output: Tensor, own: Tensor) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, own)


def _process_groups() -> dict[Any, str]:
    return {group: dist.get_backend(group) for group in list(dist.distributed_c10d._world.pg_map)}


def _device_groups() -> list[Any]:
    return [group for group, backend in _process_groups().items() if backend != "gloo"]


def device_collectives_issued() -> list[int]:
    """Returns how many collectives this rank has begun on each of its process groups, but for gloo's."""
    return collectives_issued(_device_groups())


def all_collectives_issued(*besides: Any) -> list[int]:
    return collectives_issued([group for group in _process_groups() if group not in besides])


def collectives_issued(groups: Sequence[Any]) -> list[int]:
    backends = [group._get_backend(max(group._device_types, key=lambda kind: kind.type != "cpu")) for group in groups]
    return [backend._get_sequence_number_for_group() for backend in backends]


def close_gloo_connections() -> None:
    """Makes the gloo collectives that other ranks have pending with this one fail."""
    for group, backend in _process_groups().items():
        if "gloo" in backend and group.size() > 1:
            # Gloo has no abort, but it closes all of a group's connections when a receive times out.
            with suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort_device_collectives() -> None:
    """Ends this rank's own pending collectives. All at once, as one abort can wait for a kernel of another group."""
    threads = [threading.Thread(target=group.abort, daemon=True) for group in _device_groups()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
