"""Sets the model up for a step that is measured, and tells afterwards how much of its memory was activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
from torch import nn

from lightning_memopt.blocks.activation_offload import ActivationOffload
from lightning_memopt.blocks.selection import MOST_SPLITS, parts_of, with_those_beside
from lightning_memopt.budget.controller import Budgeting
from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.measured import MeasuredStep
from lightning_memopt.budget.meter import Call, Meter, Rules
from lightning_memopt.budget.planner import Candidate
from lightning_memopt.loss.head import SMALLEST_ROWS
from lightning_memopt.optim.hooks import takes_hooks
from lightning_memopt.session import Session


class BlockTree:
    """Holds all modules that a budget may make blocks of: the usual ones, those beside them, and the parts of each."""

    def __init__(self, session: Session, *, is_fixed: bool) -> None:
        model, heads = session.job.model, session.blocks.heads
        self.usual = session.blocks.usual
        self.modules = dict(self.usual) if is_fixed else with_those_beside(model, self.usual, heads)
        self.parts: dict[str, list[str]] = {}
        self._parents: dict[str, str] = {}
        known, level = set(self.modules.values()), list(self.modules)
        for _ in range(0 if is_fixed else MOST_SPLITS):
            found = [(parent, *part) for parent in level for part in parts_of(parent, self.modules[parent])]
            level = []
            for parent, name, module in found:
                if module not in known:
                    known.add(module)
                    level.append(name)
                    self.modules[name], self._parents[name] = module, parent
                    self.parts.setdefault(parent, []).append(name)

    def blocks_for(self, modes: Mapping[str, str], unknown: str) -> tuple[dict[str, nn.Module], dict[str, str]]:
        """Returns the blocks that a plan needs, and their modes. A usual one that has never run gets `unknown`."""
        around = {each for name in modes for each in self._ancestors(name)}
        needed = {each for name, mode in modes.items() if mode != "off" for each in (name, *self._ancestors(name))}
        blocks = {name: module for name, module in self.modules.items() if name in needed or name in self.usual}
        return blocks, {name: modes.get(name, "off" if name in around else unknown) for name in blocks}

    def _ancestors(self, name: str) -> list[str]:
        return [self._parents[name], *self._ancestors(self._parents[name])] if name in self._parents else []


class Measuring:
    """Serves one attempt at a step."""

    def __init__(
        self,
        session: Session,
        budgeting: Budgeting,
        tree: BlockTree,
        offload: ActivationOffload | None,
        *,
        resident: int,
        is_training: bool,
        is_strict: bool,
    ) -> None:
        self._session, self._budgeting, self._is_training = session, budgeting, is_training
        self._tree = tree
        self._sharding, options = budgeting.sharding, session.options
        if session.mapped:
            self._sharding = self._sharding._replace(resident=resident)
        self._cost = cost_of(self._sharding, budgeting.state, budgeting.hardware)
        recompute = (
            (options.recompute or ("layer" if budgeting.sharding.is_in_lockstep else None)) if is_training else "off"
        )
        modes = dict.fromkeys(tree.modules, recompute or "layer")
        session.use_plan(tree.modules, modes, SMALLEST_ROWS, resident, budgeting.watch, has_room=False)
        self._gradients, optimizer = budgeting.baseline.gradients(), budgeting.baseline.optimizer_state()
        self.missing_state = max(self._cost.resting().optimizer - optimizer, 0)
        block_of = session.blocks.block_of
        rules = Rules(
            {parent: [block_of(tree.modules[name]) for name in own] for parent, own in tree.parts.items()},
            recompute,
            may_slice=not budgeting.sharding.is_in_lockstep and (not is_training or recompute in (None, "layer")),
            to_come=self.missing_state + max(budgeting.state.trainable - self._gradients, 0),
            most_offloaded=float("inf") if budgeting.hardware.is_on_host else budgeting.host_room_for_activations / 4,
            is_strict=is_strict,
            peers=session.job.ranks.tensor,
        )
        self.meter, self.most_offloaded = Meter(rules, budgeting.watch, offload), rules.most_offloaded
        self.meter.optimizer = optimizer

    @contextmanager
    def recording(self) -> Iterator[None]:
        session, meter = self._session, self.meter

        def after_update(*_: object) -> None:
            meter.optimizer = self._budgeting.baseline.optimizer_state()
            meter.mark()

        with ExitStack() as stack:
            stack.enter_context(self._budgeting.watch.measuring())
            for optimizer in filter(takes_hooks, session.optimizers):  # under manual optimization it steps meanwhile
                stack.enter_context(optimizer.register_step_post_hook(after_update))
            self._walks = stack.enter_context(session.blocks.counting(meter))
            with session.job.placements.local():
                stack.enter_context(meter.recording(list(session.job.model.parameters()) if self._is_training else ()))
            yield

    def candidates(self) -> Sequence[Candidate]:
        """Takes off each moment's peak what a prediction would add for the process and the state."""
        budgeting, session, moments = self._budgeting, self._session, self.meter.moments
        peak, arrived, freed, optimizer, is_forward = (
            np.array([getattr(each, name) for each in moments])
            for name in ("peak", "arrived", "freed", "optimizer", "is_forward")
        )
        resting, gradients = self._cost.resting(), budgeting.baseline.gradients()
        share = arrived / max(arrived[-1], 1)
        if self._cost.has_full_gradients or not self._is_training:
            # Those from before the step stay throughout, or else until the backward pass begins.
            stay = not self._is_training or (budgeting.accumulation > 1)
            earlier = self._gradients * (is_forward | (stay and gradients <= self._gradients))
            present = np.maximum(arrived - freed, earlier)
        else:  # the prediction has this rank's shards at rest, and the first step has none yet
            present = -max(gradients - self._gradients, 0) * (1 - share)
        activations = peak - budgeting.held() - (resting.total - np.maximum(resting.optimizer - optimizer, 0)) - present
        walked = [
            Call(session.blocks.block_of(self._tree.modules[name]), None, "layer", 0, usage)
            for name, usage in self._walks.items()
            if usage.total
        ]
        return MeasuredStep(
            [*self.meter.calls, *walked],
            moments,
            np.maximum(activations, 0),
            arrived if self._is_training else np.full_like(peak, budgeting.state.trainable),
            session.deferred_heads(),
            replace(budgeting.hardware, is_training=self._is_training),
            session.options.recompute,
        ).candidates()
