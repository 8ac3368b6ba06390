"""A Lightning strategy with ONNX Runtime, layer-wise recompute and ZeRO offload."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_memopt.errors import MemOptError
from lightning_memopt.strategy.strategy import MemOptStrategy

__all__ = ["MemOptError", "MemOptStrategy"]

StrategyRegistry.register(
    MemOptStrategy.strategy_name, MemOptStrategy, description="ONNX Runtime, recompute and ZeRO", override=True
)
