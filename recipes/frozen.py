"""Checkpoints without the frozen weights, which the module builds again from where it first took them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import lightning as L

from lightning_memopt.checkpoint import frozen
from lightning_memopt.trainer.strategy import StrategyMixin


class WithoutFrozenWeights(L.LightningModule):
    """Does what `AggregateCheckpoint(trainable_only=True)` does, for any way of saving."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fingerprints: dict[str, str] = {}
        self._was_given_frozen_weights = False

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Frozen weights that come this way may exist nowhere else, so later checkpoints keep them."""
        own = frozen.frozen_weights(self)
        self._was_given_frozen_weights |= any(state_dict.get(name, each) is not each for name, each in own.items())
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if frozen.frozen_weights(self) and not self._was_given_frozen_weights:
            frozen.leave_out(checkpoint, self, self._fingerprints)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Does for other strategies, and for `load_from_checkpoint`, what `MemOptStrategy` does by itself."""
        super().on_load_checkpoint(checkpoint)
        with suppress(RuntimeError):  # there is no Trainer
            if isinstance(self.trainer.strategy, StrategyMixin):
                return
        frozen.require_same_base(checkpoint, self)
        checkpoint["state_dict"].update({name: self.get_parameter(name) for name in frozen.left_out(checkpoint)})
