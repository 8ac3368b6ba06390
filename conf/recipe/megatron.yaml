# @package _global_
# Carries on from a Megatron checkpoint of any layout, as a Hugging Face model.
defaults:
  - override /model: megatron
  - override /data: corpus

default_recompute: layer  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
  zero_stage: 1
callbacks:
  megatron:
    _target_: lightning_memopt.ResumeFromShards
    path: ${model.checkpoint}
    megatron_args: ${model.megatron_args}
    optimizer: true  # false takes the weights alone, and starts at step 0
