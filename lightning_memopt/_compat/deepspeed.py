"""Everything that touches DeepSpeed. Set `DS_ACCELERATOR` before the first import of this module."""

import logging
import os
import sys
import sysconfig
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from lightning_memopt._compat import Feature, private
from lightning_memopt._compat.scoped import attributes, environment, ignoring, new_attributes
from lightning_memopt._compat.torch import FORWARD_HOOK_FIELDS, base_of, tensors_in, uncompiled
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.waiting import waiting

deepspeed_comm = private("deepspeed.comm.comm:")
groups = private("deepspeed.utils.groups:")
parameter_offload = private("deepspeed.runtime.zero.parameter_offload:")
partition_parameters = private("deepspeed.runtime.zero.partition_parameters:")
zero_utils = private("deepspeed.runtime.zero.utils:")

_DEPRECATED_COLLECTIVES = r"`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated"
_MODULE_MARKS = (
    *("ds_", "_ds_", "_z3_leaf", "_external_params", "_original_parameters", "all_parameters"),
    *("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward"),
)

_ANY_STAGE = (
    "deepspeed:DeepSpeedEngine._DeepSpeedEngine__check_params",
    "deepspeed:DeepSpeedEngine._cast_module_mixed_precision",
    "deepspeed:DeepSpeedEngine.allreduce_gradients",
    "deepspeed:zero.Init.param_id",
    "deepspeed.comm.comm:cdb",
    "deepspeed.comm.torch:build_shm_op",
    "deepspeed.runtime.zero.utils:os",
    "deepspeed.utils.groups:_WORLD_GROUP",
)
_STAGE_3 = (
    "deepspeed:utils.set_z3_leaf_module",
    "deepspeed:utils.z3_leaf_module",
    "deepspeed:zero.Init._convert_to_zero_parameters",
    "deepspeed:zero.Init._post_init_method",
    "deepspeed.runtime.zero.partition_parameters:PartitionedParamStatus",
    "deepspeed.runtime.zero.parameter_offload:FWD_MODULE_STACK",
    "deepspeed.runtime.zero.partition_parameters:ZeroParamStatus",
    "deepspeed.runtime.zero.partition_parameters:get_all_subclasses",
)
# Attributes of DeepSpeed's optimizer, which exist only once it is built.
_FLAT_OPTIMIZER = (
    *("_link_all_hp_params", "_optimizer_step", "averaged_gradients", "cpu_offload", "dp_process_group"),
    *("finalize_gradient_accumulation_boundary", "parallel_partitioned_bit16_groups", "round_robin_bit16_groups"),
    *("round_robin_bit16_offsets", "single_partition_of_fp32_groups"),
)
_STAGE_3_OPTIMIZER = (
    *("_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition", "_grad_acc_hooks", "_leaf_module_hooks"),
    *("_offload_boundary_param_ids", "_optimizer_states_and_gradient_swap_in", "_optimizer_step"),
    *("_swappable_optimizer_subgroup", "_writeback_swap_state", "aliased_fp32_sub_groups", "dp_process_group"),
    *("create_reduce_and_remove_grad_hooks", "fp16_groups", "fp32_partitioned_groups_flat", "offload_optimizer"),
    *("parameter_offload.partition_all_parameters", "params_in_nvme_and_cpu", "sub_group_to_group_id"),
)


@dataclass(frozen=True)
class Slice:
    """Locates flat elements `start` to `stop` of a parameter at `offset` in their partition. It may be empty."""

    parameter: nn.Parameter
    start: int
    stop: int
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class Partition:
    """Is one flat tensor that the optimizer steps. Every rank lists the same parameters in it."""

    group: int
    master: Tensor
    size: int
    slices: list[Slice]
    master_is_weights: bool  # else it is a copy: in float32 for 16-bit weights, or offloaded


def require(stage: int) -> None:
    Feature(f"zero_stage={stage}", _ANY_STAGE + _STAGE_3 * (stage == 3)).require()


def _local_rank() -> dict[str, str]:
    """DeepSpeed takes the local rank for the index of its GPU, and Lightning for a position in `devices`."""
    index = str(torch.accelerator.current_device_index() if accelerator_name() == "cuda" else 0)
    return dict.fromkeys({"LOCAL_RANK"} | {"OMPI_COMM_WORLD_LOCAL_RANK"} & set(os.environ), index)


@contextmanager
def _setting_up() -> Iterator[None]:
    """Surrounds DeepSpeed's constructors. No code of Lightning's or the user's may run within it."""
    with _quiet(), environment(**_local_rank()):
        yield


def accelerator_name() -> str:
    return deepspeed.get_accelerator().device_name()


@contextmanager
def communicating(backend: str, group: torch.distributed.ProcessGroup | None) -> Iterator[None]:
    """Lends DeepSpeed the data-parallel group as its world, and takes it back so that a later run can bring another."""
    was_initialized = deepspeed_comm.cdb is not None
    # On a CPU this would compile a shared-memory collective, with no switch to stop it.
    with _setting_up(), attributes(sys.modules["deepspeed.comm.torch"], build_shm_op=lambda: None):
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    # Ranks compare the numbers of their parameters, which count on from whatever each process did before.
    counted, deepspeed.zero.Init.param_id = deepspeed.zero.Init.param_id, 0
    try:
        with (
            attributes(groups, _WORLD_GROUP=group or torch.distributed.group.WORLD),
            # This module reads the variable in mid-step, when it must be Lightning's.
            attributes(zero_utils, os=SimpleNamespace(**vars(os) | {"environ": ChainMap(_local_rank(), os.environ)})),
            ignoring(_DEPRECATED_COLLECTIVES),
        ):
            yield
    finally:
        deepspeed.zero.Init.param_id += counted
        if not was_initialized:
            deepspeed_comm.cdb = None


def check_config(config: dict[str, Any]) -> None:
    try:
        with _quiet():
            deepspeed.DeepSpeedConfig(config)
    except (ValueError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
        raise ConfigurationError(f"DeepSpeed does not accept `deepspeed_config` or the precision: {error}") from error


def load_disk_operator() -> None:
    """Compiles the asynchronous file operator on first use."""
    # The build runs `ninja`, which pip put beside Python, whether or not that environment is activated.
    path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    purpose = "DeepSpeed's file operator to be built. A build that was killed leaves a `lock` in its folder"
    with _quiet(), environment(PATH=path), waiting(purpose):
        deepspeed.ops.op_builder.AsyncIOBuilder().load(verbose=False)


@contextmanager
def _quiet() -> Iterator[None]:
    logger = deepspeed.utils.logger
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


# Stage 3: partitioned weights


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def is_absent(parameter: Any) -> bool:
    return is_partitioned(parameter) and parameter.ds_status == partition_parameters.ZeroParamStatus.NOT_AVAILABLE


def viewed_weight(tensor: Tensor) -> Any:
    """The partitioned parameter that `tensor` is, or is a view of. Else None."""
    if is_partitioned(base := base_of(tensor)):
        return base
    # A captured graph does not record what its results are views of, so go by their memory.
    for weight in running_weights() if tensor.numel() else ():
        if 0 <= tensor.data_ptr() - weight.data_ptr() < weight.nbytes and tensor.dtype == weight.dtype:
            return weight
    return None


def running_weights() -> Iterator[nn.Parameter]:
    """Yields the gathered weights of the module whose forward is running."""
    running = parameter_offload.FWD_MODULE_STACK[-1] if parameter_offload.FWD_MODULE_STACK else nn.Module()
    for weight in running.parameters(recurse=deepspeed.utils.z3_leaf_module(running)):
        if is_partitioned(weight) and not is_absent(weight):
            yield weight


def full_shape(parameter: Any) -> torch.Size:
    return parameter.ds_shape


def partition_of(parameter: Any) -> Tensor:
    """Returns this rank's elements, with their padding."""
    return parameter.ds_tensor


def intercept(
    parameter: Any,
    before_gather: Callable[[Sequence[nn.Parameter], bool], None],
    in_flight: Callable[[Sequence[nn.Parameter], Callable[..., None]], object],
    was_written: Callable[[nn.Parameter], bool],
    after_release: Callable[[nn.Parameter], None],
) -> None:
    """Wraps the methods that DeepSpeed has given a parameter.

    `before_gather` is told whether a module's hook asks. `in_flight` takes the function that ends a begun gather, and
    returns a handle with that `wait`.
    """
    gather_each, gather_together, partition = parameter.all_gather, parameter.all_gather_coalesced, parameter.partition

    def all_gather(param_list: Any = None, **kwargs: Any) -> Any:
        before_gather(param_list or [parameter], False)
        return gather_each(param_list, **kwargs)

    def all_gather_coalesced(params: Any, *args: Any, **kwargs: Any) -> Any:
        before_gather(params := list(params), True)
        if accelerator_name() == "cuda":  # DeepSpeed gathers on a stream of its own, and a partition may be written
            deepspeed.get_accelerator().current_stream().wait_stream(deepspeed.get_accelerator().default_stream())
        return in_flight(params, gather_together(params, *args, **kwargs).wait)

    def release(param_list: Any = None, has_been_updated: bool = False, **kwargs: Any) -> None:
        for each in [parameter] if param_list is None else param_list:
            if is_absent(each):
                continue
            if is_changed := was_written(each) or has_been_updated:
                _swap_in(each)
            with torch.inference_mode(False):
                partition([each], has_been_updated=is_changed, **kwargs)
            after_release(each)

    methods = {"all_gather": all_gather, "all_gather_coalesced": all_gather_coalesced, "partition": release}
    vars(parameter).update({name: torch.compiler.disable(method) for name, method in methods.items()})


def _swap_in(parameter: Any) -> None:
    if is_on_disk(parameter) and parameter.ds_tensor.status != partition_parameters.PartitionedParamStatus.AVAILABLE:
        parameter.nvme_swapper.swap_in([parameter], async_op=False)


def gather(parameters: Sequence[Any]) -> None:
    with torch.inference_mode(False), torch.no_grad():  # an inference tensor could never be trained again
        if parameters and parameters[0].nvme_swapper is None:
            parameters[0].all_gather_coalesced(list(parameters)).wait()
        elif parameters:
            for parameter in parameters:
                parameter.all_gather()
                if is_on_disk(parameter):  # DeepSpeed would hold the swap buffer until the release
                    parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])


def release(parameters: Sequence[Any], *, changed: bool = False) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for parameter in parameters:
            parameter.partition(has_been_updated=changed)


def is_on_disk(parameter: Any) -> bool:
    return parameter.ds_tensor.final_location == "nvme"


def partition(model: nn.Module, config: dict[str, Any]) -> None:
    """Partitions the parameters that are not yet."""
    done = [parameter for parameter in model.parameters() if is_partitioned(parameter)]
    rest = [parameter for parameter in model.parameters() if not is_partitioned(parameter)]
    if done:
        done[0].convert_to_zero_parameters(param_list=rest)  # type: ignore[attr-defined]
    else:
        with _setting_up():
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=rest[0].dtype)


@contextmanager
def partitioning_new_modules(config: dict[str, Any], on_partitioned: Callable[[nn.Module], None]) -> Iterator[None]:
    """Enters `zero.Init`, and cleans up what it leaves on classes. What is on the meta device stays there."""

    class Init(deepspeed.zero.Init):
        def _post_init_method(self, module: nn.Module) -> None:
            if not any(weight.is_meta for weight in module.parameters(recurse=False)):
                super()._post_init_method(module)
                on_partitioned(module)

    with _setting_up():
        partitioning = Init(config_dict_or_path=config, tensor_overrides=[])
    try:
        with _quiet(), partitioning:
            yield
    finally:
        for module_class in partition_parameters.get_all_subclasses(nn.Module):
            for name in ("_old_init", "_old_init_subclass", "_old_apply"):
                if name in vars(module_class):
                    delattr(module_class, name)
        del nn.Module.__init_subclass__
        del torch.Tensor.__old_new__  # type: ignore[attr-defined]


def move_weights_to_disk(model: nn.Module, config: dict[str, Any]) -> None:
    """For weights partitioned in memory, when the sizes that the swap buffers need were not yet known."""
    with _setting_up():
        on_disk = deepspeed.zero.Init(config_dict_or_path=config, dtype=next(model.parameters()).dtype)
    for parameter in model.parameters():
        gather([parameter])
        strip_parameter(parameter)
        on_disk._convert_to_zero_parameters([parameter])


# Undoing it all


def plain_module_state(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes without DeepSpeed's."""
    plain = {name: value for name, value in state.items() if not name.startswith(_MODULE_MARKS)}
    plain["_parameters"] = dict(state["_parameters"].items())
    for table in FORWARD_HOOK_FIELDS:
        hooks = state[table]
        plain[table] = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_deepspeeds(hook))
    return plain


def plain_parameter_state(parameter: nn.Parameter) -> dict[str, Any]:
    names = ("grad_accum", "param_idx_in_group", "is_external_param", "nvme_swapper", "_index_in_param_group")
    prefixes = ("_memopt_", "ds_", "_ds_", "_hp_", "_dp_group", "_z3_", "_zero_")
    return {
        name: value
        for name, value in vars(parameter).items()
        if name not in names and not name.startswith(prefixes) and not _is_deepspeeds(value)
    }


def strip_module(module: nn.Module) -> None:
    state = plain_module_state(vars(module))
    state.update({table: vars(module)[table] for table in FORWARD_HOOK_FIELDS})  # users hold handles to these
    vars(module).clear()
    vars(module).update(state)


def strip_parameter(parameter: nn.Parameter) -> None:
    parameter.__dict__ = plain_parameter_state(parameter)


def _is_deepspeeds(function: Any) -> bool:
    return callable(function) and (getattr(function, "__module__", None) or "").startswith(("deepspeed.", __name__))


class _Root(nn.Module):
    """What DeepSpeed wraps and hooks in place of the LightningModule, whose steps are not its `forward`."""

    step: Callable[[], Any]

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> Any:
        return self.step()

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        return (module for module in super().modules(*args, **kwargs) if uncompiled(module) is module)

    @contextmanager
    def without_compiled_wrappers(self) -> Iterator[None]:
        """What DeepSpeed sets on a `torch.compile` wrapper would land on the module inside it."""
        with ExitStack() as stack:
            for module in list(self.modules()):
                children = {name: uncompiled(child) for name, child in module._modules.items()}
                stack.enter_context(attributes(module, _modules=children))
            yield


class ZeroEngine:
    """A DeepSpeed engine whose step is taken apart, so that Lightning's hooks see reduced gradients."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Sequence[nn.Module], config: dict[str, Any]
    ) -> None:
        self.stage: int = config["zero_optimization"]["stage"]
        self._root = _Root(model)
        self._blocks = blocks
        for block in blocks if self.stage == 3 else ():
            deepspeed.utils.set_z3_leaf_module(block, True)
        # DeepSpeed would cast the buffers along with 16-bit weights; Lightning has already cast what it should.
        with (
            _setting_up(),
            attributes(deepspeed, DeepSpeedEngine=_EngineWithoutCasts),
            self._root.without_compiled_wrappers(),
        ):
            self._engine, self._zero, *_ = deepspeed.initialize(model=self._root, optimizer=optimizer, config=config)
        needs = _STAGE_3_OPTIMIZER if self.stage == 3 else _FLAT_OPTIMIZER
        Feature(f"zero_stage={self.stage}", tuple(f"optimizer.{name}" for name in needs)).require(optimizer=self._zero)
        self.is_offloaded = "offload_optimizer" in config["zero_optimization"]
        self._rank = torch.distributed.get_rank(self._zero.dp_process_group)
        self._overrides = ExitStack()
        if self.stage == 3:
            for number, module in enumerate(self._root.modules()):
                module.ds_id = number  # type: ignore[assignment]  # as for the parameters
                for hooks in (vars(module)[table] for table in FORWARD_HOOK_FIELDS):  # Dynamo would trace them
                    hooks.update(
                        {key: torch.compiler.disable(hook) for key, hook in hooks.items() if _is_deepspeeds(hook)}
                    )
            self._reduce_by_parameter()
            self._gather_from_disk_one_by_one()
            for block in blocks:
                self._overrides.enter_context(block.register_forward_pre_hook(_watch_keyword_inputs, with_kwargs=True))
        else:
            self._share_master_weights()
        self.partitions = list(self._stage_3_partitions() if self.stage == 3 else self._flat_partitions())

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._zero.optimizer

    def forward(self, step: Callable[[], Any]) -> Any:
        """Runs a training step. A plain `backward()` of its result then reduces the gradients."""
        with new_attributes(self._root, step=step):
            return self._engine()

    def reduce_gradients(self, *, of_all: bool = False) -> list[Tensor]:
        """Ends the accumulation. Returns this rank's share of the mean gradient, to be changed in place.

        With `of_all` that covers the partitions end to end, also at stage 3, which skips the weights without one.
        """
        shares = self._reduced_gradients(of_all)
        if self.is_offloaded:  # the last copies to the host are still on their way
            deepspeed.get_accelerator().synchronize()
        return shares

    def _reduced_gradients(self, of_all: bool) -> list[Tensor]:
        zero = self._zero
        if self.stage == 3:
            shares = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
            used, keys = zero._offload_boundary_param_ids, [each.ds_id for group in zero.fp16_groups for each in group]
            for key in set(keys) - used if of_all else ():
                shares[key].zero_()
                used.add(key)
            return [shares[key] for key in keys if key in used]
        if self.stage == 2:
            zero.finalize_gradient_accumulation_boundary()
        else:
            with attributes(self._engine, _running_engine_step=True):
                self._engine.allreduce_gradients()
        if zero.cpu_offload:
            return [master.grad for master in zero.single_partition_of_fp32_groups]
        return [share for shares in zero.averaged_gradients.values() for share in shares]

    def step(self, *, apply: bool) -> None:
        """Follows `reduce_gradients`, and clears the gradients. Without `apply` it does only that."""
        overrides: dict[str, Any] = {} if apply else {"_optimizer_step": _nothing}
        if self.stage < 3:
            overrides["finalize_gradient_accumulation_boundary"] = _nothing
        with _quiet(), attributes(self._zero, **overrides), attributes(self._engine, allreduce_gradients=_nothing):
            self._engine.step()

    def close(self) -> None:
        self._overrides.close()
        self._engine.destroy()

    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the gradients and the optimizer state that this rank has. They may alias the weights."""
        zero, masters = self._zero, [partition.master for partition in self.partitions]
        stores = ("averaged_gradients", "all_grad_tensors", "accumulated_grads_in_cpu", "grad_partitions_flat_buffers")
        gradients = [getattr(zero, name, None) for name in stores], [master.grad for master in masters]
        return tensors_in(gradients), tensors_in([masters, *self.optimizer.state.values()])

    # Stage 3

    def release_all(self) -> None:
        self._zero.parameter_offload.partition_all_parameters()

    def hooks_off(self) -> AbstractContextManager[None]:
        """Modules neither gather nor release their weights within this context."""
        return attributes(
            self._zero.parameter_offload,
            pre_sub_module_forward_function=parameter_offload.FWD_MODULE_STACK.append,
            post_sub_module_forward_function=_nothing,
            pre_sub_module_backward_function=_nothing,
            post_sub_module_backward_function=_nothing,
        )

    def _reduce_by_parameter(self) -> None:
        """A leaf's gradients are reduced by a module hook, which fires too early if its input needs no gradient."""
        zero = self._zero
        for hook in zero._leaf_module_hooks + zero._grad_acc_hooks:
            hook.remove()
        for block in self._blocks:
            block._is_full_backward_hook = None
            for parameter in block.parameters():
                vars(parameter).pop("ds_z3_leaf_module", None)
        zero.create_reduce_and_remove_grad_hooks()

    def _gather_from_disk_one_by_one(self) -> None:
        """All at once would take a swap buffer for each weight."""

        def fetch(parameters: Any, forward: bool) -> None:
            gather(sorted(filter(is_absent, parameters), key=lambda parameter: parameter.ds_id))

        if self._zero.params_in_nvme_and_cpu:
            coordinator = self._zero.parameter_offload.get_param_coordinator()
            self._overrides.enter_context(
                attributes(coordinator, _PartitionedParameterCoordinator__all_gather_params=fetch)
            )

    # This rank's share of the optimizer

    def _share_master_weights(self) -> None:
        """At stages 1 and 2 a float32 master is a needless copy of the rank's slice of the weights."""
        zero, rank = self._zero, self._rank
        for master, slices in zip(
            zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True
        ):
            if (master.dtype, master.device) == (slices[rank].dtype, slices[rank].device):
                master.data = slices[rank].data
        zero._link_all_hp_params()  # its views would keep the old copies alive
        if zero.cpu_offload and accelerator_name() == "cpu" and zero.dtype == torch.float32:
            zero.param_buffer_of_bit16_for_cpu_offload_groups = list(zero.single_partition_of_fp32_groups)

    def _flat_partitions(self) -> Iterator[Partition]:
        zero, rank = self._zero, self._rank
        for group, master in enumerate(zero.single_partition_of_fp32_groups):
            first, size = rank * master.numel(), master.numel()
            slices = []
            members = zip(zero.round_robin_bit16_groups[group], zero.round_robin_bit16_offsets[group], strict=True)
            for parameter, offset in members:
                start = min(max(first - offset, 0), parameter.numel())
                stop = max(min(first + size - offset, parameter.numel()), start)
                slices.append(Slice(parameter, start, stop, max(offset - first, 0)))
            is_weights = master.data_ptr() == zero.parallel_partitioned_bit16_groups[group][rank].data_ptr()
            yield Partition(group, master, size, slices, master_is_weights=is_weights)

    def _stage_3_partitions(self) -> Iterator[Partition]:
        zero, rank = self._zero, self._rank
        for index, members in enumerate(zero.fp16_groups):
            slices, offset = [], 0
            for parameter in members:
                share = parameter.partition_numel()
                start, stop = (min(edge * share, parameter.ds_numel) for edge in (rank, rank + 1))
                slices.append(Slice(parameter, start, stop, offset))
                offset += share
            master, is_weights = zero.fp32_partitioned_groups_flat[index], index in zero.aliased_fp32_sub_groups
            yield Partition(zero.sub_group_to_group_id[index], master, offset, slices, master_is_weights=is_weights)

    def read(self, index: int) -> tuple[Tensor, dict[str, Any]]:
        """A partition's master weights and optimizer state. What is on disk is mapped, not loaded."""
        partition = self.partitions[index]
        files: dict[int, str] = {}
        if self.is_swapped(index):
            swapped = self._zero.optimizer_swapper._get_param_swap_info(partition.master).tensors
            files = {id(entry.compute_tensor): entry.swap_path for entry in swapped}

        def readable(value: Any) -> Any:
            if id(value) in files:
                return torch.from_file(files[id(value)], size=partition.size, dtype=value.dtype)
            return value.detach() if isinstance(value, Tensor) else value

        state = self.optimizer.state.get(partition.master, {})
        return readable(partition.master), {key: readable(value) for key, value in state.items()}

    @contextmanager
    def writing(self, index: int) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Like `read`, for changing them."""
        master = self.partitions[index].master
        with self._swapped_in(index) if self.is_swapped(index) else nullcontext():
            yield master.data, self.optimizer.state[master]

    @contextmanager
    def _swapped_in(self, index: int) -> Iterator[None]:
        self._zero._optimizer_states_and_gradient_swap_in(index)
        yield
        self._zero._writeback_swap_state(index, write_opt_state=True, write_gradients=False)

    def is_swapped(self, index: int) -> bool:
        return self.stage == 3 and self._zero._swappable_optimizer_subgroup(index)


class _EngineWithoutCasts(deepspeed.DeepSpeedEngine):
    _cast_module_mixed_precision = _DeepSpeedEngine__check_params = staticmethod(lambda *args: None)


def _watch_keyword_inputs(block: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DeepSpeed learns that a block's backward is over from its inputs, but looks only at the positional ones."""
    return args, {
        name: block.post_bwd_fn.apply(value) if isinstance(value, Tensor) and value.requires_grad else value
        for name, value in kwargs.items()
    }


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
