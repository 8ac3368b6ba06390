"""Picks the cost model for a sharding."""

from lightning_memopt.budget.cost.deepspeed_zero import DeepSpeedCost
from lightning_memopt.budget.cost.torch_zero import OffloadCost, TorchCost
from lightning_memopt.budget.cost.unsharded import ShardingCost
from lightning_memopt.budget.plan import Hardware, Sharding
from lightning_memopt.budget.state import ModelState


def cost_of(sharding: Sharding, state: ModelState, hardware: Hardware) -> ShardingCost:
    on_torch = OffloadCost if sharding.offload else TorchCost
    kind = ShardingCost if not sharding.stage else DeepSpeedCost if sharding.backend == "deepspeed" else on_torch
    return kind(sharding, state, hardware)
