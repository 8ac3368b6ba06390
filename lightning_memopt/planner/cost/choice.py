"""Picks the cost model for a sharding."""

from lightning_memopt.planner.cost.deepspeed_zero import DeepSpeedCost
from lightning_memopt.planner.cost.torch_zero import OffloadCost, TorchCost
from lightning_memopt.planner.cost.unsharded import ShardingCost
from lightning_memopt.planner.setting import Setting, Sharding
from lightning_memopt.planner.state import ModelState


def cost_of(sharding: Sharding, state: ModelState, setting: Setting) -> ShardingCost:
    on_torch = OffloadCost if sharding.offload else TorchCost
    kind = ShardingCost if not sharding.stage else DeepSpeedCost if sharding.backend == "deepspeed" else on_torch
    return kind(sharding, state, setting)
