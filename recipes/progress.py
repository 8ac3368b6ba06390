"""Progress as plain lines, for logs and demos."""

from typing import Any

import lightning as L


class PrintLoss(L.Callback):
    """Prints the mean training loss over all ranks since the previous line."""

    def __init__(self, every_n_steps: int) -> None:
        self._every_n_steps = every_n_steps
        self._losses: list[Any] = []
        self._step = 0

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any, **kwargs: Any) -> None:
        self._losses.append(trainer.callback_metrics["loss"])
        if trainer.global_step >= self._step + self._every_n_steps:
            loss = trainer.strategy.reduce(sum(self._losses) / len(self._losses))
            pl_module.print(f"step {trainer.global_step:4}  loss {loss:.3f}", flush=True)
            self._losses, self._step = [], trainer.global_step
