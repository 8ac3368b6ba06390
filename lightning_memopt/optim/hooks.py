"""Acts between an optimizer's closure and its update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer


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
