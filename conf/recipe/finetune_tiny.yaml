# @package _global_
# `finetune` in seconds on a CPU, with no download.
defaults:
  - finetune
  - override /model: tiny

trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
