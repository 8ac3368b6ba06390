# @package _global_
# Fine-tunes a vision transformer on a folder of images.
defaults:
  - override /model: vit
  - override /data: images

default_recompute: layer  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
trainer:
  max_epochs: 3
