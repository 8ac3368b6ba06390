# @package _global_
# `seq2seq` in seconds on a CPU, with no download.
defaults:
  - seq2seq
  - override /model: bart_tiny

trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
