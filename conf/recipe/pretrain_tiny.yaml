# @package _global_
# `pretrain` in seconds on a CPU, with no download.
defaults:
  - pretrain
  - override /model: llama_tiny

data:
  tokenizer: null
  sequence_length: 64
trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
