# @package _global_
# Trains LoRA adapters on any causal language model of the group `model`.
model:
  _target_: lightning_memopt.recipes.lora.LoraCausalLM
  learning_rate: 2.0e-4
  schedule: linear
  rank: 8
  alpha: 16
  dropout: 0.0
  target_modules: all-linear  # or names, such as [q_proj, v_proj]
  frozen_dtype: null  # float32; bfloat16 and nf4 (4 bits) are lossy
default_recompute: layer  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
