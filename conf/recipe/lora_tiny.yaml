# @package _global_
# `lora` in seconds on a CPU, with no download.
defaults:
  - lora
  - override /model: llama_tiny

model:
  learning_rate: 1.0e-2
trainer:
  accelerator: cpu
  max_epochs: 1
  limit_train_batches: 20
  limit_val_batches: 5
