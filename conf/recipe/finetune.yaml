# @package _global_
# Fine-tunes a causal language model on text.
default_recompute: layer  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
