"""Opens, merges and reshards checkpoints of any supported format, without DeepSpeed or a process group."""

from lightning_memopt.checkpoint.aggregation import aggregate, huggingface_config
from lightning_memopt.checkpoint.detection import open_checkpoint
from lightning_memopt.checkpoint.resharding import reshard

__all__ = ["aggregate", "huggingface_config", "open_checkpoint", "reshard"]
