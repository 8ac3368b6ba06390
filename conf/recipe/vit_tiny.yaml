# @package _global_
# `vit` in seconds on a CPU, with no download.
defaults:
  - vit
  - override /model: vit_tiny

data:
  batch_size: 8
  num_workers: 0
trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
