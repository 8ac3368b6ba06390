"""Puts the engine and recompute on a model's blocks, and gives each its policy."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.autograd.saved_tensors import bytes_kept_for
from lightning_memopt.blocks.block import Block, BlockSetup
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.blocks.policy import BlockMeter, EngineUse, Usage
from lightning_memopt.blocks.recompute.tuning import BlockTuner
from lightning_memopt.blocks.rewind.reach import forget_classes
from lightning_memopt.blocks.routing import routed
from lightning_memopt.blocks.selection import Segment, segmented, with_those_beside
from lightning_memopt.blocks.substitutes import Substitutes
from lightning_memopt.device import heap
from lightning_memopt.errors import EngineError, listed
from lightning_memopt.report import LayerReport

if TYPE_CHECKING:
    from lightning_memopt.engine.matmul import Matmul


class Blocks:
    """Holds the blocks of one model, for one run."""

    def __init__(self, model: nn.Module, usual: Mapping[str, nn.Module], setup: BlockSetup) -> None:
        self.usual, self.heads, self._model, self._setup = dict(usual), setup.heads, model, setup
        self.has_room = not setup.has_budget  # for memory that no plan has counted
        self._every = {module: Block(name, module, setup) for name, module in usual.items()}
        self._in_use = list(self._every.values())
        self._added_routes = ExitStack()
        self._substitutes: dict[Block, Substitutes] = {}
        self._wants_substitutes = False
        self._tuner: BlockTuner | None = None
        self._next: Mapping[str, nn.Module] | None = None
        self._usage: dict[str, Usage] = {}
        self._meter: BlockMeter | None = None
        self._may_add_blocks, self._is_measured = False, setup.advice is not None

    @property
    def modules(self) -> list[nn.Module]:
        return list(self.usual.values())

    @property
    def every(self) -> Iterable[Block]:
        return self._every.values()

    @property
    def matmul(self) -> "Matmul | None":
        """Is set if eager code is to multiply on ONNX Runtime."""
        return self._setup.autotuner.matmul if self._setup.autotuner else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(forget_classes)
            if engine := self._setup.engine:
                stack.callback(engine.backend.close)
            for block in self._in_use:
                stack.enter_context(routed(block.module, block, when_compiled=block.when_compiled))
            with self._added_routes:
                yield

    # Which modules are the blocks

    def follow_activations(self, *, may_add_blocks: bool) -> None:
        """Serves blocks that a step does not call. With `may_add_blocks`, the first steps also choose further ones."""
        self._wants_substitutes, self._may_add_blocks, setup = True, may_add_blocks, self._setup
        if may_add_blocks:
            may_split = not (setup.engine and setup.engine.is_chosen)
            self._tuner = BlockTuner(self.usual, is_layer=setup.recompute == "layer", may_split=may_split)
        self._use(with_those_beside(self._model, self.usual, setup.heads) if may_add_blocks else self.usual)

    def use_plan(
        self, blocks: Mapping[str, nn.Module], modes: Mapping[str, str], *, on_engine: bool, has_room: bool
    ) -> None:
        """A budget's blocks may lie within each other."""
        self.has_room = has_room
        if list(blocks.values()) != [block.module for block in self._in_use]:
            self._use(blocks)
        engine = EngineUse.ALWAYS if on_engine else EngineUse.IF_FASTER if has_room else EngineUse.NEVER
        for block in self._in_use:
            block.set_mode(modes[block.name])
            block.policy = replace(block.policy, engine=EngineUse.NEVER if block.is_added else engine)
            block.is_suspended = False

    def block_of(self, module: nn.Module) -> Block:
        return self._every[module]

    def _use(self, blocks: Mapping[str, nn.Module]) -> None:
        for name, module in blocks.items():
            if module not in self._every:
                self._every[module] = Block(name, module, self._setup, is_added=True)
        self._in_use = [self._every[module] for module in blocks.values()]
        in_use = set(self._in_use)
        for block in self.every:
            block.policy, block.segments = replace(block.policy, is_split=block not in in_use), []
        inner = {each for module in blocks.values() for each in module.modules() if each is not module}
        for segment in blocks.values():
            if isinstance(segment, Segment) and self._every.get(segment.whole) in in_use:
                self._every[segment.whole].segments = segment.siblings
                inner.add(segment)
        outermost = {name: module for name, module in blocks.items() if module not in inner}
        self._added_routes.close()
        self._added_routes.enter_context(segmented(outermost))
        for block in (block for block in self._in_use if block.is_added):
            when_compiled = "bypass" if block.module in inner else block.when_compiled
            self._added_routes.enter_context(routed(block.module, block, when_compiled=when_compiled))
        if self._wants_substitutes:
            owners = Counter(module for block in outermost.values() for module in block.modules())
            taken = {*self._setup.heads, *(module for module, count in owners.items() if count > 1)}
            served = [self._every[module] for module in outermost.values()]
            served += [self._every[each] for block in served for each in block.segments if each in self._every]
            for block in set(served) - self._substitutes.keys():
                self._substitutes[block] = Substitutes(block, self._setup, taken, may_add_blocks=self._may_add_blocks)

    def _with_substitutes(self, block: Block) -> list[Block]:
        return [block, *(self._substitutes[block].blocks() if block in self._substitutes else ())]

    # Steps

    def begin_training_step(self, steps_left: int | None) -> None:
        if self._setup.autotuner and self._setup.autotuner.begin_step(self._model, steps_left):
            heap.trim()  # blocks that move to the engine leave it unused

    def run(self, step: Callable[[], Any], *, is_training: bool, guard: MemoryGuard | None) -> Any:
        """Runs a step's forward pass. One of training also chooses the next one's blocks, while that is open."""
        if self._next is not None:  # until now a replay could need the blocks as they were
            self._use(self._next)
            self._next = None
        if not (is_training and (tuner := self._tuner)):
            with self._stepping(is_training, guard):
                return step()
        with self.counting() as usage, self._stepping(is_training, guard):
            output = step()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        [kept] = self._setup.peers.highest([bytes_kept_for(loss) if isinstance(loss, Tensor) else 0])
        self._next = tuner.after_step({block.name: block.module for block in self._in_use}, usage, kept)
        if tuner.message:
            self._setup.notices.say("saves little", tuner.message)
        self._tuner = None if tuner.is_done else tuner
        return output

    @contextmanager
    def _stepping(self, is_training: bool, guard: MemoryGuard | None) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in self._in_use:
                usage, meter = self._usage.get(owner.name), self._meter
                for block in self._with_substitutes(owner):
                    block.begin_step()
                    block.policy = replace(
                        block.policy, in_step=True, is_measured=self._is_measured, guard=guard, usage=usage, meter=meter
                    )
                    stack.callback(block.end_step)
                is_cut = any(self._every.get(each) in self._substitutes for each in owner.segments)
                if is_training and owner in self._substitutes and not is_cut:
                    stack.enter_context(self._substitutes[owner].installed())
            yield

    @contextmanager
    def counting(self, meter: BlockMeter | None = None) -> Iterator[dict[str, Usage]]:
        """Yields what each block's recompute drops within this context, in the calls that `meter` does not record."""
        with attributes(self, _usage=(usage := {block.name: Usage() for block in self._in_use}), _meter=meter):
            yield usage

    def trim(self) -> None:
        """Returns the memory that the engine keeps for the next step."""
        if self._setup.engine:
            self._setup.engine.backend.trim()

    # Saying what happened

    def review_first_training_step(self, state_bytes: int) -> None:
        setup, self._is_measured = self._setup, False
        if setup.advice and (message := setup.advice.message(state_bytes)):
            setup.notices.say("advice", message)
        message = (
            f"`training_step` called none of the blocks ({listed(self.usual) or 'the model has none'}), so it ran in "
            "plain PyTorch without recompute. Set `layers` to modules that it calls."
        )
        usual = [self._every[module] for module in self.usual.values()]
        if setup.engine and setup.engine.strict and not any(each.calls and not each.is_walked for each in usual):
            raise EngineError(f"strict=True, but {message}")
        wants_blocks = setup.engine or setup.recompute in ("selective", "layer")
        if wants_blocks and not any(block.calls for block in [*self._reported(), *usual]):
            setup.notices.say("no blocks", message)

    def reports(self) -> tuple[LayerReport, ...]:
        return tuple(block.report() for block in self._reported())

    def _reported(self) -> list[Block]:
        staying = [each for each in self._in_use if not each.is_added or self._next is None or each.name in self._next]
        blocks = (block for owner in staying for block in self._with_substitutes(owner))
        return [block for block in blocks if not block.is_added or block.recompute.has_dropped]

    def counts(self) -> tuple[int, int, int]:
        """Returns the numbers of compilations, of exported graphs and of graphs from the cache."""
        engine = self._setup.engine
        return (engine.compilations, engine.backend.exports, engine.backend.cache_hits) if engine else (0, 0, 0)
