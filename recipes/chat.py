"""Instruction tuning: next-token training on the assistant's turns."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt import MemOptError
from lightning_memopt.recipes.batches import Batch
from lightning_memopt.recipes.lora import LoraCausalLM


class ChatLM(LoraCausalLM):
    """Takes the batches of `ChatData`. The loss is a mean over the learned tokens of all ranks and accumulated batches.

    `forward` returns a sum over as many terms as the batch's `count` says.
    """

    _step = -1  # the optimizer step that the following belong to
    _counts: tuple[float, ...] = (1.0,)  # up to each batch that is still to come in it, as a mean over the ranks
    _sum: Tensor | float = 0.0
    _earlier = 0.0  # the count of the step's batches before a resume, over all ranks
    _so_far = 0.0  # the same, with the batches since
    _has_checked_packing = False

    def forward(self, batch: Batch) -> Tensor:
        return token_losses(self.net, batch, "sum")

    def check(self, batch: Batch) -> None:
        self.require_fitting(batch["input_ids"], "sequence_length")
        if "position_ids" in batch and not self._has_checked_packing:
            self._require_examples_apart()
            self._has_checked_packing = True

    def on_train_start(self) -> None:
        self._step = -1

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._step == self.global_step:
            self._counts = self._counts[1:]
            return
        trainer = self.trainer
        left = trainer.accumulate_grad_batches - batch_idx % trainer.accumulate_grad_batches
        own = accumulate(batch["counts"][: int(min(left, trainer.num_training_batches - batch_idx))])
        counts = trainer.strategy.reduce(torch.tensor(list(own), dtype=torch.float32, device=self.device))
        self._step, self._counts, self._sum = self.global_step, tuple(counts.tolist()), 0.0
        self._earlier *= left < trainer.accumulate_grad_batches

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self(batch)
        self._sum = self._sum + loss.detach()
        self.log("loss", self._sum / self._counts[0], prog_bar=True, sync_dist=True)
        ranks = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        self._so_far = self._earlier + ranks * self._counts[0]
        # Lightning divides by the number of batches, and the gradients are averaged over the ranks.
        return loss * (self.trainer.accumulate_grad_batches / (self._counts[-1] + self._earlier / ranks))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["accumulated_count"] = self._so_far

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._earlier = self._so_far = checkpoint.get("accumulated_count", 0.0)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("val_loss", self(batch) / batch["count"], prog_bar=True, sync_dist=True, batch_size=batch["count"])

    @torch.no_grad()
    def _require_examples_apart(self) -> None:
        """A model that ignores the restart of positions, such as a recurrent one, lets an example see the others."""
        positions = torch.tensor([[0, 1, 0, 1]] * 2, device=self.device)
        tokens = torch.tensor([[2, 3, 4, 5], [6, 7, 4, 5]], device=self.device)
        modes = {module: module.training for module in self.net.modules()}
        try:
            logits = self.net.eval()(input_ids=tokens, position_ids=positions, use_cache=False).logits.float()
        except TypeError:  # it takes no positions
            logits = None
        for module, mode in modes.items():
            module.training = mode
        if logits is None or (logits[0, 2:] - logits[1, 2:]).norm() > 1e-4 * (logits[0, :2] - logits[1, :2]).norm():
            raise MemOptError(
                f"Packed examples would see each other in this {self.net.config.model_type}. Set data.packing=false."
            )


def token_losses(net: Any, batch: Batch, reduction: str) -> Tensor:
    """Returns the cross-entropy of the batch's targets, which is 0 where nothing is learned."""
    inputs = {key: batch[key] for key in ("input_ids", "position_ids") if key in batch}
    logits = net(**inputs, use_cache=False).logits
    return F.cross_entropy(logits.float().flatten(0, 1), batch["targets"].flatten(), reduction=reduction)
