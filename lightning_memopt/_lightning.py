"""The strategy and the callbacks for `lightning.pytorch`. `pl.py` has the same for `pytorch_lightning`."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry

from lightning_memopt.callbacks.aggregate_checkpoint import AggregateCheckpointMixin
from lightning_memopt.callbacks.memory_report import MemoryReportMixin
from lightning_memopt.callbacks.resume_from_shards import ResumeFromShardsMixin
from lightning_memopt.trainer.strategy import StrategyMixin


class _Base(Strategy):
    def __init__(self: Any, **kwargs: Any) -> None:
        self._take_settings(DDPStrategy(**kwargs))  # LightningCLI reads this line to learn the arguments


class MemOptStrategy(StrategyMixin, _Base):
    __doc__ = StrategyMixin.__doc__


class AggregateCheckpoint(AggregateCheckpointMixin, ModelCheckpoint):
    __doc__ = AggregateCheckpointMixin.__doc__


class MemoryReport(MemoryReportMixin, Callback):
    __doc__ = MemoryReportMixin.__doc__


class ResumeFromShards(ResumeFromShardsMixin, Callback):
    __doc__ = ResumeFromShardsMixin.__doc__


StrategyRegistry.register("memopt", MemOptStrategy, description="ONNX Runtime, recompute and ZeRO", override=True)
