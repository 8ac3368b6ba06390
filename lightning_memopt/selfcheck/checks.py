"""Defines the checks of `memopt check`. Each runs in processes of its own, and returns a summary and figures."""

import statistics
from dataclasses import replace
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_memopt import AggregateCheckpoint, MemOptStrategy
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.footprint import size
from lightning_memopt.selfcheck import workload as workloads
from lightning_memopt.selfcheck.workload import Workload, fit

Outcome = tuple[str, dict[str, Any]]

# Of the distance that training moved the weights.
_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 0.1
_UNTIMED_STEPS = 2
_FEWEST_TOKENS = 4096  # with fewer, the engine's and the libraries' own memory would outweigh the activations


class CheckFailure(Exception):
    """Signals that the package ran, and that its result is wrong."""


def equality(device: str, model: str, precision: str, **options: Any) -> Outcome:
    """Compares the weights and the random streams with those of plain Lightning."""
    torch.backends.cudnn.allow_tf32 = False
    workload = getattr(workloads, model)()
    _, expected = fit(workload, device, precision=precision)
    streams = _random_streams(device)
    strategy = MemOptStrategy(strict=precision == "32-true" and options["engine"] != "torch", **options)
    _, actual = fit(workload, device, strategy, precision=precision)
    if not torch.equal(_random_streams(device), streams):
        raise CheckFailure("the random stream differs from plain Lightning's")
    summary, figures = _compared(workload, actual, expected)
    fallbacks = sorted({layer.fallback for layer in strategy.report().layers if layer.fallback})
    return summary + "; partly in PyTorch" * bool(fallbacks), figures | {"fallbacks": fallbacks}


def sharding(device: str, **options: Any) -> Outcome:
    """Compares training and a test afterwards with `ddp`, or on one device with plain Lightning."""
    workload, strategy = workloads.gpt2(dropout=0.0), MemOptStrategy(engine="torch", recompute="layer", **options)
    _, expected = fit(workload, device)
    _, actual = fit(workload, device, strategy)
    samples: Any = workload.samples(1) * actual.world_size  # the same for every rank
    losses = [each.test(each.lightning_module, DataLoader(samples), verbose=False)[0] for each in (actual, expected)]
    if not abs(losses[0]["loss"] / losses[1]["loss"] - 1) < _TOLERANCE:
        raise CheckFailure(f"the test's loss is {losses[0]['loss']}, and plain Lightning's {losses[1]['loss']}")
    return _compared(workload, actual, expected)


def resuming(device: str, **options: Any) -> Outcome:
    """Saves in mid-epoch, and compares a run that resumes from there, without ZeRO, with the unbroken one."""
    workload = workloads.gpt2()
    saving = (AggregateCheckpoint if options else ModelCheckpoint)(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    _, expected = fit(workload, device, MemOptStrategy(engine="torch", **options), callbacks=[saving])
    run, actual = fit(workload, device, MemOptStrategy(engine="torch"), ckpt_path="step=2.ckpt")
    if len(run.losses) != 2:
        raise CheckFailure(f"{len(run.losses)} steps followed the checkpoint, where 2 were left")
    return _compared(workload, actual, expected)


def budget(device: str) -> Outcome:
    """Sets a budget that plain Lightning passes, and compares the measured peak with it."""
    workload, precision = workloads.llama_for(device), _usual_precision(device)
    if workload.batch_size * len(workload.samples(1)[0]["labels"]) < _FEWEST_TOKENS:
        workload = replace(workload, batch_size=2 * workload.batch_size)
    plain = fit(workload, device, steps=2, precision=precision)[0]
    allowed = plain.held_before + int(0.7 * (plain.peak - plain.held_before))
    strategy = MemOptStrategy(memory_budget=allowed)
    run, predicted = fit(workload, device, strategy, precision=precision)[0], strategy.report().predicted_peak
    summary = f"peak {size(run.peak)} of {size(allowed)}; predicted {size(predicted or 0)}; plain {size(plain.peak)}"
    if run.peak > allowed:
        raise CheckFailure(summary)
    return summary, {"budget": allowed, "peak": run.peak, "predicted_peak": predicted, "plain_peak": plain.peak}


def speed(device: str, peer: str | None = None, **options: Any) -> Outcome:
    """Measures one contender between two runs of plain Lightning."""
    workload = workloads.llama_for(device)
    settings: dict[str, Any] = {"steps": 5 if device == "cpu" else 8, "precision": _usual_precision(device)}
    prepare = {
        "checkpoint": lambda net: net.gradient_checkpointing_enable({"use_reentrant": False}),
        "compile": lambda net: net.compile(),
        None: lambda net: None,
    }[peer]
    before = fit(workload, device, **settings)[0]
    run = fit(workload, device, None if peer else MemOptStrategy(**options), prepare=prepare, **settings)[0]
    after = fit(workload, device, **settings)[0]
    plain = statistics.median(before.step_seconds[_UNTIMED_STEPS:] + after.step_seconds[_UNTIMED_STEPS:])
    seconds = statistics.median(run.step_seconds[_UNTIMED_STEPS:])
    figures = {"workload": workload.name, "precision": settings["precision"], "first_step": run.step_seconds[0]}
    plain_peak = min(before.peak, after.peak)  # the first loads libraries, and the second inherits the contender's
    figures |= {"step": seconds, "plain_step": plain, "peak": run.peak, "plain_peak": plain_peak}
    return f"{plain / seconds:.2f}x the speed, {run.peak / plain_peak:.2f}x the peak ({size(run.peak)})", figures


def _usual_precision(device: str) -> str:
    if device == "cpu":
        return "32-true"
    return "bf16-mixed" if device_of(device).has_bfloat16(natively=True) else "16-mixed"


def _random_streams(device: str) -> Tensor:
    return torch.cat([each.generator.get_state() for each in (HOST, device_of(device))])


def _compared(workload: Workload, actual: L.Trainer, expected: L.Trainer) -> Outcome:
    def flat(module: L.LightningModule) -> Tensor:
        return torch.cat([tensor.flatten().double() for tensor in module.state_dict().values()])

    start, end = flat(workloads.new_module(workload)), flat(expected.lightning_module)
    error = float((flat(actual.lightning_module) - end).norm() / (end - start).norm())
    summary = f"weights off by {error:.0e} of their movement"
    if not error < (_TOLERANCE_IN_16_BITS if "16" in str(actual.precision) else _TOLERANCE):
        raise CheckFailure(summary)
    return summary, {"error": error, "ranks": dist.get_world_size() if dist.is_initialized() else 1}
