# @package _global_
# `chat` in seconds on a CPU, with no download.
defaults:
  - chat
  - override /model: llama_tiny

model:
  learning_rate: 3.0e-3
data:
  sequence_length: 256
trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
