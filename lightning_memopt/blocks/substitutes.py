"""Serves a block that the step does not call: by the other methods, the inner modules or the layers that it does."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.block import Block, BlockSetup
from lightning_memopt.blocks.recompute.walk import Walk
from lightning_memopt.blocks.routing import Args, Forward, Kwargs, routed
from lightning_memopt.blocks.selection import inner_modules, other_methods


class Substitutes:
    """Are routed during each training step until the block itself is called, which ends them for good."""

    def __init__(self, block: Block, setup: BlockSetup, taken: Collection[nn.Module], *, may_add_blocks: bool) -> None:
        """The modules that are `taken` are heads, or belong to another block too."""
        self._block, self._taken, self._is_needed = block, taken, True
        self._may_walk = not setup.has_sharded_weights  # no layer's call would gather them
        self._methods: dict[str, Block] = {}
        self._parts: list[Substitutes] = []
        if may_add_blocks and not isinstance(module := block.module, nn.Sequential):
            for name in other_methods(module, taken):
                self._methods[name] = Block(f"{block.name}.{name}()", module, setup, is_added=True)
            for name, inner in inner_modules(block.name, module, taken):
                self._parts.append(
                    Substitutes(Block(name, inner, setup, is_added=True), setup, taken, may_add_blocks=True)
                )

    def blocks(self) -> list[Block]:
        """Returns those that may run in the block's place."""
        return [*self._methods.values(), *(each for part in self._parts for each in (part._block, *part.blocks()))]

    @contextmanager
    def installed(self) -> Iterator[None]:
        block = self._block
        if not self._is_needed:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(attributes(block, on_entry=partial(self._end, stack)))
            if self._may_walk and isinstance(block.module, nn.Sequential):
                stack.enter_context(Walk(block.module, block.start_walk).installed(self._taken))
            for name, method in self._methods.items():
                route = partial(self._run_method, method)
                stack.enter_context(routed(block.module, route, when_compiled="bypass", method=name))
            for part in self._parts:
                stack.enter_context(routed(part._block.module, part._block, when_compiled="bypass"))
                stack.enter_context(part.installed())
            yield

    def _end(self, routes: ExitStack) -> None:
        self._is_needed, self._methods, self._parts = False, {}, []
        routes.close()

    def _run_method(self, method: Block, function: Forward, args: Args, kwargs: Kwargs) -> Any:
        def alone(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for each in self.blocks():
                    stack.enter_context(attributes(each, is_suspended=True))
                result = function(*args, **kwargs)
            if not self._is_needed:
                method.recompute.refuse("it calls `forward`", method.policy)
            return result

        return method(alone, args, kwargs)
