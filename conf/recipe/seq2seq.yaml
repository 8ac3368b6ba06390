# @package _global_
# Fine-tunes BART, split over pairs of devices, with ZeRO-1 across the pairs.
defaults:
  - override /model: bart
  - override /data: pairs

strategy:
  recompute: layer
  tensor_parallel: 2
  zero_stage: 1
trainer:
  devices: 2
