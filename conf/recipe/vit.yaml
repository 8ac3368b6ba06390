# @package _global_
# Fine-tunes a vision transformer on a folder of images.
defaults:
  - override /model: vit
  - override /data: images

strategy:
  recompute: layer
trainer:
  max_epochs: 3
