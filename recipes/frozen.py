"""Checkpoints without the frozen weights, which the module builds again from where it first took them."""

from collections.abc import Mapping
from typing import Any

import lightning as L
from torch import nn

from lightning_memopt.checkpoint.formats.lightning import note, own_section
from lightning_memopt.trainer.resuming import fingerprint, require_same_base
from lightning_memopt.trainer.strategy import StrategyMixin


class WithoutFrozenWeights(L.LightningModule):
    """Saves a fingerprint in place of each frozen weight, as `AggregateCheckpoint(trainable_only=True)` does."""

    _fingerprints: Mapping[str, str] = {}
    _was_given_frozen_weights = False

    def _frozen(self) -> dict[str, nn.Parameter]:
        named = self.named_parameters(remove_duplicate=False)
        return {name: weight for name, weight in named if not weight.requires_grad}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Frozen weights that come this way may exist nowhere else, so later checkpoints keep them."""
        self._was_given_frozen_weights |= any(
            state_dict.get(name, weight) is not weight for name, weight in self._frozen().items()
        )
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._was_given_frozen_weights or not (frozen := self._frozen()):
            return
        # The copy of a sharded weight is the full one.
        self._fingerprints = {
            name: self._fingerprints.get(name) or fingerprint(weight.detach().clone())
            for name, weight in frozen.items()
        }
        for name in frozen:
            checkpoint["state_dict"].pop(name, None)
        note(checkpoint, frozen=self._fingerprints)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Does for other strategies, and for `load_from_checkpoint`, what `MemOptStrategy` does by itself."""
        try:
            if isinstance(self.trainer.strategy, StrategyMixin):
                return
        except RuntimeError:  # there is no Trainer
            pass
        left_out = own_section(checkpoint).get("frozen", {})
        require_same_base(self, left_out, nn.Parameter.detach)
        checkpoint["state_dict"].update({name: self.get_parameter(name) for name in left_out})
