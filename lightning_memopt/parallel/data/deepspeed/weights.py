"""A model's weights under ZeRO: whole when someone needs them so, and ordinary again afterwards."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat import deepspeed
from lightning_memopt._notices import Notices
from lightning_memopt._saved_tensors import pack_checked, saving_with, unpack_checked
from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.errors import CheckpointError, ConfigurationError
from lightning_memopt.parallel.layout import full_shape, shaped_as
from lightning_memopt.parallel.ranks import Ranks


@contextmanager
def gathered(parameters: Sequence[nn.Parameter], *, changed: bool = False) -> Iterator[None]:
    """Makes partitioned parameters whole. Every rank must enter it."""
    absent = list(filter(deepspeed.is_absent, parameters))
    for parameter in absent:
        deepspeed.gather([parameter])
    try:
        yield
    finally:
        deepspeed.release(absent, changed=changed)


def whole(parameter: nn.Parameter) -> Tensor:
    with gathered([parameter]):
        return parameter.data


@contextmanager
def true_shapes(model: nn.Module) -> Iterator[None]:
    """Gives absent parameters their shapes but no data."""
    with shaped_as({weight: full_shape(weight) for weight in model.parameters() if deepspeed.is_absent(weight)}):
        yield


def saving_weights_by_reference(names: Mapping[nn.Parameter, str]) -> AbstractContextManager[Any]:
    """A linear layer saves a view of its weight, or of autocast's copy, which would stay until the backward pass."""

    def pack(tensor: Tensor) -> Any:
        if (base := deepspeed.viewed_weight(tensor)) is None and (cast := deepspeed.cast_weight(tensor)) is not None:
            layout, dtype = (tensor.shape, tensor.stride(), tensor.storage_offset()), tensor.dtype
            return lambda: whole(cast).to(dtype).as_strided(*layout)
        if base is None:
            return partial(unpack_checked, pack_checked(tensor))
        if deepspeed.is_absent(base):
            raise ConfigurationError(
                f"{names.get(base)} is used while it is partitioned, and so empty. Under zero_stage=3 a weight is "
                "whole in its module's forward, or when read as an attribute, but not through `parameters()`. Use "
                "the optimizer's `weight_decay` for a penalty, or set zero_stage=2."
            )
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

        def view() -> Tensor:
            data = whole(base)
            return data.as_strided(shape, strides, data.storage_offset() + offset)

        return view

    return saving_with(pack, lambda unpack: unpack())


@contextmanager
def copyable(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Within this context a deep copy or a pickle of the model, or of any part of it, is an ordinary one."""

    def module_state(module: nn.Module) -> dict[str, Any]:
        state = deepspeed.plain_module_state(type(module).__getstate__(module))
        del state["__getstate__"]
        return state

    def plain(parameter: nn.Parameter) -> nn.Parameter:
        if deepspeed.is_absent(parameter):
            ranks.barrier("Under zero_stage=3, copying or pickling a model outside `strategy.gathered_weights()`")
        ordinary = nn.Parameter(whole(parameter).clone(), parameter.requires_grad)
        vars(ordinary).update(deepspeed.plain_parameter_state(parameter))
        del ordinary.__deepcopy__, ordinary.__reduce_ex__
        return ordinary

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes(module, __getstate__=partial(module_state, module)))
        for parameter in model.parameters():
            stack.enter_context(
                attributes(
                    parameter,
                    __deepcopy__=lambda memo, source=parameter: plain(source),
                    __reduce_ex__=lambda protocol, source=parameter: plain(source).__reduce_ex__(protocol),
                )
            )
        yield


def make_ordinary(model: nn.Module, spill: Spill, notices: Notices) -> None:
    """Gives every parameter its whole value in host storage of its own, and removes DeepSpeed's marks."""
    for parameter in model.parameters():
        if deepspeed.is_partitioned(parameter) or parameter.untyped_storage().nbytes() != parameter.nbytes:
            value = whole(parameter)
            try:
                parameter.data = spill.keep(value)
            except CheckpointError as error:  # the trained weights must not be lost over it
                notices.say("spill", f"{error}. The whole model is kept in memory instead.")
                parameter.data = value.to("cpu", copy=True)
        deepspeed.strip_parameter(parameter)
    for module in model.modules():
        deepspeed.strip_module(module)


@contextmanager
def built_partitioned(config: dict[str, Any]) -> Iterator[None]:
    """Modules made within this context are partitioned as soon as each is initialized."""
    with ExitStack() as stack:
        if "transformers" in sys.modules:
            stack.enter_context(_hugging_face_knows(config))
        stack.enter_context(deepspeed.partitioning_new_modules(config))
        stack.enter_context(_InitializePartitioned())
        yield


@dataclass
class _HuggingFaceConfig:
    """What `transformers` asks of its `HfDeepSpeedConfig`, which would need `accelerate`."""

    config: dict[str, Any]

    def is_zero3(self) -> bool:
        return True


@contextmanager
def _hugging_face_knows(config: dict[str, Any]) -> Iterator[None]:
    """`from_pretrained` and the default initialization gather weights only while they know of ZeRO-3."""
    from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

    known = _HuggingFaceConfig(config)  # held here, since `transformers` keeps a weak reference
    set_hf_deepspeed_config(known)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()


class _InitializePartitioned(TorchFunctionMode):
    """A parent that initializes its children's weights finds them partitioned, and would write to empty tensors."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        owner = getattr(target, "_data_of", target)
        if not deepspeed.is_absent(owner):
            return function(*args, **kwargs)
        name = function.__name__
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
            with gathered([owner], changed=True):
                function(owner.data, *args[1:], **{key: value for key, value in kwargs.items() if key != "tensor"})
                torch.distributed.broadcast(owner.data, 0)
            return target
        result = function(*args, **kwargs)
        if result is not None and (name == "detach" or getattr(function, "__self__", None) is Tensor.data):
            result._data_of = owner
        return result
