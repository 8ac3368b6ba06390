# @package _global_
# Fine-tunes a causal language model on text.
strategy:
  recompute: layer
