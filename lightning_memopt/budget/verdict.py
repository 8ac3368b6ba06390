"""Decides what follows from a measured step: to go on, to move to another sharding, or to refuse the budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from lightning_memopt.budget import sharding as shardings
from lightning_memopt.budget.controller import JITTER, TRAINING, Budgeting
from lightning_memopt.budget.history import Measurement
from lightning_memopt.budget.lossy import lossy_savings
from lightning_memopt.budget.meter import MAY_KEEP
from lightning_memopt.budget.plan import MODES, UPDATES, WHOLE, Sharding
from lightning_memopt.budget.planner import Candidate, Constraints, Solution
from lightning_memopt.budget.refusal import nothing_fits
from lightning_memopt.budget.wording import as_budget
from lightning_memopt.errors import OverBudgetError, PlanningError, listed
from lightning_memopt.session import Session

_WORTH_RESHARDING = 0.8  # of the step time


class Verdict:
    def __init__(self, session: Session, budgeting: Budgeting) -> None:
        self._session, self._budgeting, self._budget = session, budgeting, budgeting.budget
        self.is_strict = False  # the next measured step must take as little as it can
        self.pending: OverBudgetError | None = None  # of the sanity check, until training has been measured too
        self._for_evaluation = 0

    def refusal(
        self, step: str, batch_size: int, *, could_take_less: bool, is_sanity_check: bool
    ) -> OverBudgetError | None:
        """Follows `Budgeting.learn`. Returns the error for a batch that no plan fits, under any sharding."""
        budgeting, history = self._budgeting, self._budgeting.history(step)
        assert history.current
        smallest, gather, pending = history.current.solution, budgeting.gather(step), None
        fits = all(gather(smallest.peak <= self._budget))
        self.is_strict = not fits and any(gather(could_take_less))
        if self.is_strict:
            history.drop_latest()
            return None
        if step == TRAINING:
            if budgeting.may_reshard and not all(gather(fits and smallest.spares_nothing)):
                smallest = self._consider_resharding(history.current)
            pending, self.pending = next(filter(None, gather(self.pending)), None), None
        if budgeting.next_sharding or (fits and not pending):
            return None
        needed = self._needed(step, smallest, history.current)
        history.drop_latest()  # the Tuner goes on with a smaller batch
        if pending and max(gather(self._for_evaluation)) >= needed:
            return pending
        error = self._worded(step, smallest, needed, batch_size)
        if not is_sanity_check:
            return error
        if needed > self._for_evaluation:
            self.pending, self._for_evaluation = error, needed
        return None

    def after_failure(self, reached: int, failure: str) -> OverBudgetError | None:
        """Returns the error for an allocation that failed in a measured step, if the budget had no room for it."""
        reached -= self._budgeting.movable() * (len(self._budgeting.shardings) > 1)
        if (least := max(reached, self._budgeting.least_for_state())) <= self._budget:
            return None
        return OverBudgetError(
            f"{self._budgeting.asked} is too small: an allocation failed even under the plan that takes the least "
            f'memory ({failure}). The step needs at least memory_budget="{as_budget(least)}".'
        )

    def gradient_error(self) -> Callable[[], PlanningError]:
        """Returns what raises for a reader of a freed gradient. It outlives the run, so it holds no model."""
        history, asked = self._budgeting.history(TRAINING), self._budgeting.asked

        def error() -> PlanningError:
            searches = [each.solution.search for each in history.measurements]
            keeping = [replace(each, choices=replace(each.choices, updates=UPDATES[:2])) for each in searches]
            needed = _with_margin(
                max((each.peak(each.smallest()) for each in keeping), default=0) + JITTER + history.unmeasured
            )
            advice = f' The smallest that keeps the gradients is memory_budget="{as_budget(needed)}".' * bool(keeping)
            return PlanningError(f"A weight's `.grad` was used, but {asked} leaves no room to keep it.{advice}")

        return error

    def _consider_resharding(self, measurement: Measurement) -> Solution:
        """Sets `next_sharding` if another is needed, or is much faster. Returns this rank's smallest solution."""
        budgeting, constraints = self._budgeting, self._budgeting.constraints(TRAINING)
        others = [
            each for each in budgeting.shardings if each.kind != budgeting.sharding.kind or budgeting.sharding.resident
        ]
        solutions = [measurement.solution, *(self._under(each, measurement, constraints) for each in others)]
        everyone = budgeting.gather(TRAINING)(
            [(each.peak, *each.rank, -each.plan.sharding.resident) for each in solutions]
        )
        worst = [tuple(map(max, zip(*figures, strict=True))) for figures in zip(*everyone, strict=True)]
        ranked = [
            (earliness, seconds * (1 if index else _WORTH_RESHARDING), index, -resident)
            for index, (peak, earliness, seconds, resident) in enumerate(worst)
            if peak <= self._budget
        ]
        *_, index, resident = min(ranked, default=(0, 0))
        if index:
            budgeting.next_sharding = solutions[index].plan.sharding._replace(resident=resident)
        # Another sharding's peak is only predicted, so it must be notably lower.
        margin = min(shardings.NOTABLE, worst[0][0] / 20)
        return solutions[min(range(len(worst)), key=lambda at: worst[at][0] + margin * bool(at))]

    def _under(self, sharding: Sharding, measurement: Measurement, constraints: Constraints) -> Solution:
        """Predicts a measured step under another sharding."""
        candidates = measurement.candidates
        if sharding.is_in_lockstep:
            usual = self._session.blocks.usual
            candidates = [_limited(candidates[0], lambda name: MODES[: 3 if name in usual else 1])]
        constraints = replace(constraints, shardings=[sharding], most_resident=math.inf)
        return self._budgeting.history(TRAINING).solve(candidates, constraints, self._budget)

    def _needed(self, step: str, smallest: Solution, measurement: Measurement) -> int:
        """Returns a budget under which a new run fits, also in its first step, whose sharding goes by the state."""
        budgeting, gather = self._budgeting, self._budgeting.gather(step)
        needed = _with_margin(max(gather(smallest.peak)))
        among = shardings.open_shardings(self._session.options, budgeting.hardware)
        if step == TRAINING and len(among) > 1 and not budgeting.left_out:
            constraints = budgeting.constraints(TRAINING)
            start = replace(constraints, shardings=among, most_resident=math.inf, baseline=constraints.held, held=0)
            first = self._under(
                shardings.by_state(start, needed, may_move_up=budgeting.can_move),
                measurement,
                replace(constraints, updates=[WHOLE]),
            )
            peak = first.search.footprint(first.search.smallest())
            needed = max(needed, *gather(_with_margin(peak.total - peak.optimizer)))
        return needed

    def _worded(self, step: str, smallest: Solution, needed: int, batch_size: int) -> OverBudgetError:
        session, budgeting, peak = self._session, self._budgeting, smallest.footprint
        # Slices shrink no further than to a few rows, so a smaller batch goes by what the blocks need as a whole.
        whole = _limited(smallest.candidate, lambda _: MODES[:3]).modes
        search = replace(smallest.search, choices=replace(smallest.search.choices, modes=whole, measured={}))
        activations, rest = search.footprint(search.smallest()).activations, needed - peak.activations
        notes = [budgeting.left_out]
        usual = (each for each in session.blocks.every if not (each.is_added or each.is_head))
        if kept := [each.name for each in usual if each.recompute.obstacle]:
            notes.append(f"{listed(kept)} cannot be recomputed; `strategy.report()` says why.")
        if len(budgeting.shardings) > 1 and not budgeting.may_reshard:
            notes.append("The ZeRO stage cannot change during this run. Try a higher `zero_stage`.")
        return nothing_fits(
            session.options,
            self._budget,
            smallest,
            step=step,
            needed=needed,
            batch_size=batch_size,
            fits=lambda rows: rest + activations * rows / batch_size <= self._budget,
            lossy=lossy_savings(session.job.model, session.blocks.modules, budgeting.state, peak),
            note=" ".join(filter(None, notes)),
        )


def _with_margin(peak: int) -> int:
    return peak + max(JITTER, int(2 * MAY_KEEP * peak))


def _limited(candidate: Candidate, allowed: Callable[[str], Sequence[str]]) -> Candidate:
    modes = {name: [mode for mode in own if mode in allowed(name)] or own for name, own in candidate.modes.items()}
    return Candidate(candidate.profiles, modes)
