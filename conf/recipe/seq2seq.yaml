# @package _global_
# Fine-tunes BART, split over pairs of devices, with ZeRO-1 across the pairs.
defaults:
  - override /model: bart
  - override /data: pairs

default_recompute: layer  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
  tensor_parallel: 2
  zero_stage: 1
trainer:
  devices: 2
