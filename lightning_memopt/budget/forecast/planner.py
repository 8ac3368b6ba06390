"""Plans a step from its traces. It tries the usual blocks first, and slices and finer ones only if those do not fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from lightning_memopt.blocks.selection import finer, with_those_beside
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.forecast.dry_run import DryRun
from lightning_memopt.budget.plan import MODES
from lightning_memopt.budget.planner import Candidate, Constraints, Solution, best_of, solve
from lightning_memopt.loss.discovery import heads_of
from lightning_memopt.options import Options

_WORTH_SPLITTING = 0.02  # of the peak


class Forecaster:
    def __init__(self, dry_run: DryRun, options: Options, batch: Any) -> None:
        self._dry_run, self._options, self._batch = dry_run, options, batch
        self._modules: dict[str, nn.Module] = {}
        self._smallest: tuple[Mapping[str, nn.Module], Constraints] | None = None

    def smallest(self, constraints: Constraints, rows: int) -> Solution:
        """Keeps to the blocks that were best for the first size, since each trace takes seconds."""
        if not self._smallest:
            found = self.solve(constraints, 0, rows)
            hardware = found.search.predictors[0].hardware
            self._smallest = (
                {name: self._modules[name] for name in found.candidate.modes},
                replace(constraints, shardings=found.search.choices.shardings, hardware=hardware),
            )
            return found
        blocks, constraints = self._smallest
        return solve([self._candidate(blocks, constraints, rows)], constraints, 0)

    def solve(self, constraints: Constraints, limit: float, rows: int | None = None) -> Solution:
        """With `rows` the batch is taken to be of that size."""
        options, model, hardware = self._options, self._dry_run.module, constraints.hardware
        blocks: Mapping[str, nn.Module] | None = self._dry_run.blocks
        assert blocks is not None
        solutions = [solve([self._candidate(blocks, constraints, rows)], constraints, limit)]
        if not (shardings := [each for each in constraints.shardings if not each.is_in_lockstep]):
            return solutions[0]
        constraints = replace(constraints, shardings=shardings, hardware=replace(hardware, may_slice=True))
        floor = solve([Candidate.of_state_alone(0, constraints.state)], constraints, 0).peak
        may_refine = hardware.engine == "torch" and not options.layers
        if may_refine:
            blocks = with_those_beside(model, blocks, heads_of(model) if options.chunked_loss else ())
        while blocks and solutions[-1].peak > max(limit, floor):
            candidate = self._candidate(blocks, constraints, rows)
            solutions.append(last := solve([candidate], constraints, limit))
            working, least = candidate.profiles[0].working, _WORTH_SPLITTING * last.peak
            blocks = finer(blocks, working, least, len(solutions) - 2) if may_refine else None
        return best_of(solutions, limit)

    def _candidate(self, blocks: Mapping[str, nn.Module], constraints: Constraints, rows: int | None) -> Candidate:
        hardware = constraints.hardware
        profile = self._dry_run.profile(self._batch, blocks=blocks, hardware=hardware, rows=rows)
        modes = (self._options.recompute,) if self._options.recompute else MODES[:3]
        sliced = (*modes, *SLICED) if hardware.may_slice and "layer" in modes else modes
        self._modules |= blocks
        return Candidate([profile], {name: modes if name in profile.unsliced else sliced for name in blocks})
