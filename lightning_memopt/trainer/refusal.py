"""Says that nothing fits a memory budget, and what would."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from lightning_memopt.budget.lossy import lossy_savings
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import PlanningError
from lightning_memopt.trainer.planner import Choice, Planner
from lightning_memopt.trainer.planning import as_budget, described

_MUCH, _NOTABLE = 0.2, 0.02  # of the peak


def nothing_fits(
    planner: Planner,
    budget: int,
    smallest: Choice,
    needed: int,
    batch_size: int,
    fits: Callable[[int], bool] | None,
    note: str = "",
) -> PlanningError:
    """`fits` tells whether a batch of a smaller size would, if that can be known."""
    options, peak = planner.options, smallest.search.footprint(smallest.plan)
    assert options.memory_budget
    is_training = planner.hardware.is_training
    plan = f"That plan has {described(smallest.plan)}" if is_training else f"That is for `{planner.step}`"
    lines = [
        f"{options.memory_budget.described(budget)} is too small. "
        f'The smallest that fits is memory_budget="{as_budget(needed)}".',
        f"{plan}. At its peak: {peak}.",
        _why_no_less(planner, smallest) if peak.activations > _MUCH * peak.total else "",
    ]
    rest = replace(peak, activations=0).total
    sizes = [rows for rows in range(batch_size - 1, 0, -1) if batch_size % rows == 0]
    if fits and sizes and peak.other + peak.weights < budget and fits(1):
        rows = sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=fits)]
        accumulation = smallest.search.predictors[0].hardware.accumulation * batch_size // rows
        with_same = f" with accumulate_grad_batches={accumulation} would fit, and makes the same global batch."
        lines.append(f"A batch size of {rows}{with_same if is_training else ' would fit.'}")
    elif fits or rest > budget:
        lines.append(f"No smaller batch would fit: {size(rest)} is not activations.")
        if not options.zero.offload_path:
            lines[-1] += (
                " An `offload_path` to a disk, or more devices, would take weights and optimizer state off this one."
            )
    if is_training and options.recompute in ("off", "selective"):
        lines.append(f'recompute="{options.recompute}" is set. Leave it unset for the budget to choose.')
    if options.engine_is_chosen and options.engine != "torch":
        lines.append('With engine="auto" and without `strict`, a budget can also do without the engine\'s memory.')
    dry_run = planner.dry_run
    savings = lossy_savings(dry_run.module, dry_run.blocks.values(), dry_run.state, peak)
    if notable := [f"{size(count)} by {name}" for name, count in savings.items() if count > _NOTABLE * peak.total]:
        lines.append(f"Lossy options, named as in the recipes, change what is learned and save {'; '.join(notable)}.")
    return PlanningError("\n".join(filter(None, [*lines, note])))


def _why_no_less(planner: Planner, smallest: Choice) -> str:
    profile = smallest.search.predictors[0].profile
    activations = smallest.search.footprint(smallest.plan).activations
    name = max(profile.unsliced, key=lambda name: profile.working.get(name, 0), default=None)
    if name and profile.working.get(name, 0) > activations / 3:
        cause = f"Block {name} holds {size(profile.working[name])} at once"
        cause += f", and cannot run in slices, as {profile.unsliced[name]}."
    elif not planner.hardware.is_training or planner.options.recompute in ("off", "selective"):
        return ""
    else:
        cause = "Those activations are the blocks' inputs and working memory, and what the step makes outside them."
    can_offload = planner.hardware.is_training and not planner.hardware.has_tier
    return cause + " With an `offload_path`, activations can wait on a disk." * can_offload
