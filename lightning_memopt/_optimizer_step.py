"""Acting between an optimizer's closure and its update, and a faster update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer


def before_update(optimizer: Optimizer, action: Callable[[], None]) -> AbstractContextManager[Any]:
    """Within this context, each step calls `action` once the gradients are there."""

    def after(closure: Callable[[], Any]) -> Any:
        result = closure()
        action()
        return result

    def hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(after, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(after, args[1]), *args[2:]), kwargs
        return action()

    return optimizer.register_step_pre_hook(hook) if takes_hooks(optimizer) else nullcontext()


@contextmanager
def around_update(optimizer: Optimizer, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Within this context, each update runs in `context()`, and the closure and the user's hooks outside it."""
    depth, entered = 0, ExitStack()  # a subclass's call of `super().step()` runs the hooks again

    def count(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def enter() -> None:
        if depth == 1:
            entered.close()
            entered.enter_context(context())

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            entered.close()

    if not takes_hooks(optimizer):
        yield
        return
    with (
        optimizer.register_step_pre_hook(count),
        before_update(optimizer, enter),
        optimizer.register_step_post_hook(leave) as handle,
        entered,
    ):
        hooks: Any = handle.hooks_dict_ref()
        hooks.move_to_end(handle.id, last=False)
        yield


def takes_hooks(optimizer: Optimizer) -> bool:
    """Wrappers such as Lookahead never call `Optimizer.__init__`, and take none."""
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:
        return False
    return True


def is_fusable(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW)


@contextmanager
def fused_on_cpu(optimizer: Optimizer) -> Iterator[None]:
    """Has Adam use PyTorch's fused kernel, which makes one pass and no temporaries, unless the user has chosen.

    The switch is set only during the update, so a checkpoint holds the groups as the user made them.
    """
    switched: list[dict[str, Any]] = []

    def switch() -> None:
        switched.extend(group for group in optimizer.param_groups if can_fuse(optimizer, group))
        for group in switched:
            group["fused"] = True

    def restore(*_: Any) -> None:
        while switched:
            group = switched.pop()
            group["fused"] = None
            # The kernel does not tell autograd that it wrote to the weights.
            torch.autograd.graph.increment_version([weight for weight in group["params"] if weight.grad is not None])

    if not is_fusable(optimizer):
        yield
        return
    with before_update(optimizer, switch), optimizer.register_step_post_hook(restore):
        try:
            yield
        finally:
            restore()


def can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    has_chosen = (group.get("fused"), group.get("foreach")) != (None, None)
    has_tensor_setting = any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    if has_chosen or has_tensor_setting or group.get("capturable") or group.get("differentiable"):
        return False
    return all(
        all(map(_is_plain, (weight, weight.grad, *optimizer.state.get(weight, {}).values())))
        for weight in group["params"]
        if weight.grad is not None
    )


def _is_plain(tensor: Any) -> bool:
    """The kernel walks memory without a look at the strides."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.dtype == torch.float32
        and tensor.is_contiguous()
    )
