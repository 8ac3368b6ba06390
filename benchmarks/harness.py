"""Runs variants of a Trainer side by side, one step at a time.

Each variant has processes of its own, so that its peak memory is its own. They take turns, so that a machine whose
speed drifts slows all of them alike. Linux only: memory is read from /proc.
"""

import ctypes
import gc
import importlib
import logging
import mmap
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

MIB = 2**20
WARM_UP_STEPS = 2
_CACHESTAT = 451


class LanguageModel(L.LightningModule):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net.train()

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(input_ids=batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


@dataclass(frozen=True)
class Variant:
    """`build` returns the model, and its strategy or a `BareDeepSpeed`. It must be picklable."""

    build: Callable[[], tuple[L.LightningModule, Any]]
    batches: tuple[int, int] | Callable[[int], list[Any]]  # the shape of one of tokens, or what makes that many
    ranks: int = 1
    steps_per_turn: int = 1  # short steps need a run of them to show their steady pace
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the Trainer


@dataclass(frozen=True)
class BareDeepSpeed:
    """DeepSpeed's own training loop, with the model's optimizer, no clipping, and otherwise its defaults."""

    stage: int

    def fit(self, model: LanguageModel, batches: list[torch.Tensor], turns: "_TakeTurns", ranks: int) -> None:
        import deepspeed

        os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE=str(ranks))
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_optimization": {"stage": self.stage},
        }
        engine, *_ = deepspeed.initialize(model=model.net, optimizer=model.configure_optimizers(), config=config)
        for index, batch in enumerate(batches):
            turns.begin(index)
            batch = batch.to(engine.device)
            loss = engine(input_ids=batch, labels=batch).loss
            engine.backward(loss)
            engine.step()
            turns.end(index, loss)
        turns.finish(engine.device)


@dataclass
class Result:
    """Memory is the largest over ranks, in bytes."""

    seconds: list[float] = field(default_factory=list)
    warm_up: list[float] = field(default_factory=list)  # the seconds of each turn
    loss: float = 0.0
    machine_flops: float = 0.0  # per second, of one large matrix product between the turns
    imports: int = 0
    tensors: int = 0  # alive after a backward pass: weights, gradients, optimizer state and buffers for them
    peak: int = 0  # over the steps after the warm-up
    lifetime_peak: int = 0  # from the start of the process to the end of `fit`
    cached: int = 0  # of the files without a name, in the kernel's page cache
    report: Any = None  # of a `MemOptStrategy`

    def speed_against(self, other: "Result") -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True))


def memory(field_name: str) -> int:
    """A figure of /proc/self/status, such as VmRSS, VmHWM or RssAnon, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field_name}:"))


def cached_bytes() -> int:
    """Returns how much of this process's files without a name the page cache holds. It needs Linux 6.5."""
    counts, everything, total = (ctypes.c_uint64 * 5)(), (ctypes.c_uint64 * 2)(), 0
    files = {path.stat().st_ino: path for path in Path("/proc/self/fd").iterdir() if path.is_file()}
    for path in files.values():
        if (
            not path.stat().st_nlink
            and ctypes.CDLL(None).syscall(_CACHESTAT, int(path.name), everything, counts, 0) == 0
        ):
            total += counts[0] * mmap.PAGESIZE
    return total


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join_ranks(rank: int, size: int, port: int) -> None:
    """Sets up this process as one of `size`, with its share of the cores and without start-up noise."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    logging.getLogger("lightning").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", ".*_TakeTurns.on_after_backward")


def import_late(*others: str) -> None:
    """Every variant imports these first, so that none is charged for them."""
    for name in ("onnx", "onnxruntime", "torch._dynamo", "transformers.modeling_utils", *others):
        importlib.import_module(name)


def bare_trainer(**settings: Any) -> L.Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(**quiet | {"use_distributed_sampler": False} | settings)


def matrix_product_flops(accelerator: str) -> float:
    size = 2048 if accelerator == "cpu" else 8192
    a, b, product = torch.rand(3, size, size, device=accelerator)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        torch.mm(a, b, out=product)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def compare(
    variants: Mapping[str, Variant],
    steps: int,
    accelerator: str = "cpu",
    warm_up_steps: int = WARM_UP_STEPS,
    preloaded: Sequence[str] = (),
) -> dict[str, Result]:
    """Modules that are `preloaded` are imported once for all processes, whose peaks then lack some libraries' pages."""
    context: Any = multiprocessing.get_context("forkserver" if preloaded else "spawn")
    context.set_forkserver_preload(list(preloaded))
    results = {name: Result() for name in variants}
    lines: dict[str, list[Connection]] = {}
    processes = []

    def take_turn(name: str, *, is_awaited: bool = True) -> list[Any]:
        time.sleep(0.05)  # the threads of the last turn spin for a while
        for line in lines[name]:
            line.send(None)
        return [line.recv() for line in lines[name] if is_awaited]

    try:
        for name, variant in variants.items():
            port, pipes = free_port(), [context.Pipe() for _ in range(variant.ranks)]
            for rank, (_, theirs) in enumerate(pipes):
                arguments = (variant, warm_up_steps, steps, accelerator, rank, port, theirs)
                processes.append(context.Process(target=_train, args=arguments))
                processes[-1].start()
                theirs.close()
            lines[name] = [ours for ours, _ in pipes]
        for line in (line for own in lines.values() for line in own):
            line.recv()  # it has imported all, and waits
        for name, result in results.items():
            take_turn(name, is_awaited=False)
            result.warm_up = [
                variants[name].steps_per_turn * max(seconds for seconds, _ in take_turn(name))
                for _ in range(warm_up_steps)
            ]
        limits = []
        for _ in range(steps):
            limits.append(matrix_product_flops(accelerator))
            for name, result in results.items():
                turn = take_turn(name)
                result.seconds.append(max(seconds for seconds, _ in turn))
                result.loss = turn[0][1]
        for name, result in results.items():
            result.machine_flops = statistics.median(limits)
            *figures, reports = zip(*take_turn(name), strict=True)
            result.imports, result.tensors, result.peak, result.lifetime_peak, result.cached = map(max, figures)
            result.report = reports[0]
    finally:
        for process in processes:
            process.join(5)
            process.kill()
    return results


def print_table(rows: list[list[str]]) -> None:
    """In Markdown, as the docs have it."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")


class _TakeTurns(L.Callback):
    def __init__(self, line: Connection, steps_per_turn: int, warm_up_steps: int) -> None:
        self._line, self._steps, self._warm_up_steps = line, steps_per_turn, warm_up_steps
        self.early_peak = self.peak = self.tensors = self.cached = 0

    def begin(self, index: int) -> None:
        if index % self._steps == 0:
            self._line.recv()
            if index == self._warm_up_steps * self._steps:
                self.early_peak = memory("VmHWM")
                reset_peak_memory()
            self._start = time.perf_counter()

    def end(self, index: int, loss: torch.Tensor) -> None:
        if (index + 1) % self._steps == 0:
            value = loss.item()  # also waits for the device
            self._line.send(((time.perf_counter() - self._start) / self._steps, value))

    def finish(self, device: torch.device) -> None:
        self.peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else memory("VmHWM")
        self.cached = cached_bytes()
        self._line.recv()

    def on_train_batch_start(self, trainer: L.Trainer, model: L.LightningModule, batch: Any, index: int) -> None:
        self.begin(index)

    def on_after_backward(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if trainer.global_step == self._warm_up_steps - 1 <= WARM_UP_STEPS:  # a longer warm-up is timed
            alive = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
            alive += [weight.grad for weight in model.parameters() if type(weight.grad) is torch.Tensor]
            storages = [tensor.untyped_storage() for tensor in alive if not tensor.is_meta]
            self.tensors = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def on_train_batch_end(self, trainer: L.Trainer, model: Any, output: Any, batch: Any, index: int) -> None:
        self.end(index, output["loss"])

    def on_train_epoch_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self.finish(model.device)
        trainer.should_stop = True


def _train(
    variant: Variant, warm_up: int, steps: int, accelerator: str, rank: int, port: int, line: Connection
) -> None:
    join_ranks(rank, variant.ranks, port)
    os.environ["DS_ACCELERATOR"] = accelerator
    import_late(*["deepspeed"] * (variant.ranks > 1))
    imports = memory("VmRSS") if accelerator == "cpu" else 0
    line.send(None)
    line.recv()
    torch.manual_seed(0)
    model, strategy = variant.build()
    generator = torch.Generator().manual_seed(rank)
    count = (warm_up + steps) * variant.steps_per_turn
    shape = variant.batches
    batches = shape(count) if callable(shape) else list(torch.randint(1000, (count, *shape), generator=generator))
    turns = _TakeTurns(line, variant.steps_per_turn, warm_up)
    if isinstance(strategy, BareDeepSpeed):
        strategy.fit(model, batches, turns, variant.ranks)
    else:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            settings = {"accelerator": accelerator, "devices": variant.ranks, "default_root_dir": folder}
            settings |= {"max_epochs": 1, **variant.settings}
            trainer = bare_trainer(strategy=strategy, callbacks=[turns], **settings)
            trainer.fit(model, DataLoader(batches, batch_size=None))
    report = strategy.report() if hasattr(strategy, "report") else None
    line.send((imports, turns.tensors, turns.peak, max(turns.early_peak, memory("VmHWM")), turns.cached, report))
