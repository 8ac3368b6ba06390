# @package _global_
# Trains a causal language model from scratch.
defaults:
  - override /model: llama_small

data:
  tokenizer: openai-community/gpt2
  sequence_length: 512
  batch_size: 8
default_recompute: selective  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
