"""The strategy and the callbacks for projects that import `pytorch_lightning`."""

from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy, Strategy, StrategyRegistry

from lightning_memopt.callbacks.aggregate_checkpoint import AggregateCheckpointMixin
from lightning_memopt.callbacks.memory_report import MemoryReportMixin
from lightning_memopt.callbacks.resume_from_shards import ResumeFromShardsMixin
from lightning_memopt.errors import MemOptError
from lightning_memopt.trainer.strategy import StrategyMixin

__all__ = ["AggregateCheckpoint", "MemOptError", "MemOptStrategy", "MemoryReport", "ResumeFromShards"]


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
