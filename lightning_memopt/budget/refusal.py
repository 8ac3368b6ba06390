"""Says that nothing fits a memory budget, and what would."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace

from lightning_memopt.budget.planner import Solution
from lightning_memopt.budget.wording import ACCUMULATION_CAVEAT, as_budget, described
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import OverBudgetError
from lightning_memopt.options import Options

_MUCH, _NOTABLE = 0.2, 0.02  # of the peak


def nothing_fits(
    options: Options,
    budget: int,
    smallest: Solution,
    *,
    step: str,
    needed: int,
    batch_size: int,
    fits: Callable[[int], bool],
    lossy: Mapping[str, int],
    note: str = "",
) -> OverBudgetError:
    """`fits` tells whether a batch of a smaller size would. `lossy` has what each option of that kind would save."""
    assert options.memory_budget
    peak, hardware = smallest.footprint, smallest.search.predictors[0].hardware
    plan = f"That plan has {described(smallest.plan)}" if hardware.is_training else f"That is for `{step}`"
    lines = [
        f"{options.memory_budget.described(budget)} is too small. "
        f'The smallest that fits is memory_budget="{as_budget(needed)}".',
        f"{plan}. At its peak: {peak}.",
        _why_no_less(options, smallest) if peak.activations > _MUCH * peak.total else "",
    ]
    rest = replace(peak, activations=0).total
    sizes = [rows for rows in range(batch_size - 1, 0, -1) if batch_size % rows == 0]
    if sizes and peak.other + peak.weights < budget and fits(1):
        rows = sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=fits)]
        same = f"With accumulate_grad_batches={hardware.accumulation * batch_size // rows} that is as many samples"
        lines.append(f"A batch size of {rows} should fit.")
        lines[-1] += f" {same} for each update, {ACCUMULATION_CAVEAT}." * hardware.is_training
    elif rest > budget:
        lines.append(f"No smaller batch would fit: {size(rest)} is not activations.")
        if not options.zero.offload_path and hardware.is_on_host:
            lines[-1] += (
                " An `offload_path` to a disk, or more devices, would take weights and optimizer state off this one."
            )
    if hardware.is_training and options.recompute in ("off", "selective"):
        lines.append(f'recompute="{options.recompute}" is set. Leave it unset for the budget to choose.')
    if options.engine_is_chosen and options.engine != "torch":
        lines.append('With engine="auto" and without `strict`, a budget can also do without the engine\'s memory.')
    if notable := [f"{size(count)} by {name}" for name, count in lossy.items() if count > _NOTABLE * peak.total]:
        lines.append(f"Lossy options, named as in the recipes, change what is learned and save {'; '.join(notable)}.")
    return OverBudgetError("\n".join(filter(None, [*lines, note])))


def _why_no_less(options: Options, smallest: Solution) -> str:
    predictor = smallest.search.predictors[0]
    profile, hardware = predictor.profile, predictor.hardware
    name = max(profile.unsliced, key=lambda name: profile.working.get(name, 0), default=None)
    if name and profile.working.get(name, 0) > smallest.footprint.activations / 3:
        cause = f"Block {name} saves {size(profile.working[name])} in one call"
        cause += f", and cannot run in slices, as {profile.unsliced[name]}."
    elif not hardware.is_training or options.recompute in ("off", "selective"):
        return ""
    else:
        cause = "Those activations are the blocks' inputs and working memory, and what the step makes outside them."
    can_offload = hardware.is_training and not hardware.has_tier
    return cause + " With an `offload_path`, activations can wait on a disk." * can_offload
