"""Opens and merges checkpoints of any supported format, without DeepSpeed or a process group."""

from lightning_memopt.checkpoint.aggregation import aggregate
from lightning_memopt.checkpoint.detection import open_checkpoint

__all__ = ["aggregate", "open_checkpoint"]
