# @package _global_
# `megatron` in seconds on a CPU, with no download.
defaults:
  - megatron

data:
  tokenizer: null
  sequence_length: 16
trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
