"""Builds the models that the checks train from a config, and trains them all in one way."""

import gc
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_memopt.callbacks.report.gauges import PeakGauge
from lightning_memopt.device import device_of, heap

_GIB = 1 << 30


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], nn.Module]
    samples: Callable[[int], list[dict[str, Tensor]]]
    batch_size: int


def gpt2(*, dropout: float = 0.1) -> Workload:
    """Returns a GPT-2 whose vocabulary and batch are large enough for the loss to be chunked."""
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    sizes = {"vocab_size": 8192, "n_positions": 48, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **rates)
    return Workload("GPT-2", lambda: transformers.GPT2LMHeadModel(config), _tokens(8192, 48), 4)


def unusual() -> Workload:
    """Returns a GPT-2 whose blocks draw from Python's random stream, and keep a result that must get no gradient."""

    def hook(module: Any, inputs: Any, output: Tensor) -> Tensor:
        module.logged = (0 * output).sqrt().sum()
        return output * random.uniform(0.5, 1.5)

    def build() -> nn.Module:
        net: Any = gpt2().build()
        for block in net.transformer.h:
            block.mlp.register_forward_hook(hook)
        return net

    return replace(gpt2(), build=build)


def resnet() -> Workload:
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[2], layer_type="basic")

    def samples(count: int) -> list[dict[str, Tensor]]:
        images = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        return [{"pixel_values": image, "labels": torch.tensor(index % 2)} for index, image in enumerate(images)]

    return Workload("ResNet", lambda: transformers.ResNetForImageClassification(config), samples, 4)


def llama_for(device: str) -> Workload:
    """Returns a Llama of which plain Lightning fills up to half the device."""
    width, depth, vocabulary, batch_size, length = 256, 4, 8192, 8, 256
    if not device_of(device).is_host and (free := device_of(device).free()) > 5 * _GIB:
        width, depth, batch_size = (2048, 12, 16) if free > 70 * _GIB else (1024, 8, 8 if free > 14 * _GIB else 2)
        vocabulary, length = 32000, 1024
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        use_cache=False,
    )

    def build() -> nn.Module:
        with torch.device(device):
            return transformers.LlamaForCausalLM(config)

    name = f"Llama, {depth} x {width}, batch {batch_size} x {length}"
    return Workload(name, build, _tokens(vocabulary, length), batch_size)


def _tokens(vocabulary: int, length: int) -> Callable[[int], list[dict[str, Tensor]]]:
    def samples(count: int) -> list[dict[str, Tensor]]:
        rows = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
        return [{"input_ids": row, "labels": row} for row in rows]

    return samples


class _Module(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net.train()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.net(**batch).loss

    def test_step(self, batch: dict[str, Tensor]) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With the default epsilon, Adam turns the rounding noise of a gradient that should be 0 into a full step.
        return torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-3)


@dataclass
class Measurements(L.Callback):
    """Records one `fit`. The peak is the process's on a CPU; on a GPU it is PyTorch's and ONNX Runtime's."""

    device: torch.device
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    held_before: int = 0
    peak: int = 0

    def on_train_batch_start(self, trainer: L.Trainer, *args: Any) -> None:
        device_of(self.device).synchronize()
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, *args: Any) -> None:
        device_of(self.device).synchronize()
        self.step_seconds.append(time.perf_counter() - self._began)
        self.losses.append(outputs["loss"].item())
        self.peak = self._gauge.read() + max(device_of(self.device).uncounted() - self._beyond, 0)

    def begin(self) -> None:
        gc.collect()
        heap.trim()
        self.held_before, self._beyond = device_of(self.device).in_use(), device_of(self.device).uncounted()
        self._gauge = PeakGauge(self.device)
        self._gauge.restart()


def fit(
    workload: Workload,
    device: str,
    strategy: Any = None,
    *,
    steps: int = 4,
    prepare: Callable[[Any], Any] = lambda net: None,
    ckpt_path: str | None = None,
    **settings: Any,
) -> tuple[Measurements, L.Trainer]:
    """Trains an epoch of `steps` on all the processes of the check. Without a `strategy` it is plain Lightning."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    run = Measurements(torch.device(device))
    run.begin()
    module = new_module(workload)
    prepare(module.net)
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [run, *settings.pop("callbacks", [])]
    trainer = L.Trainer(
        accelerator=device,
        devices=ranks,
        strategy=strategy or "auto",
        plugins=[LightningEnvironment()],
        callbacks=callbacks,
        enable_checkpointing=len(callbacks) > 1,
        max_epochs=1,
        gradient_clip_val=1.0,
        **quiet | settings,
    )
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    samples: Any = workload.samples(steps * workload.batch_size)
    trainer.fit(module, DataLoader(samples, workload.batch_size // replicas, shuffle=True), ckpt_path=ckpt_path)
    return run, trainer


def new_module(workload: Workload) -> L.LightningModule:
    L.seed_everything(0, verbose=False)
    return _Module(workload.build())
