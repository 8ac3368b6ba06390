# @package _global_
# Tunes a chat model to prefer chosen answers to rejected ones.
defaults:
  - override /model: smollm2
  - override /data: preferences

model:
  _target_: lightning_memopt.recipes.dpo.PreferenceLM
  beta: 0.1  # the higher, the closer the model stays to its reference
  learning_rate: 1.0e-6
  schedule: linear
  rank: null  # trains every weight; a number trains LoRA adapters of that rank
  alpha: 16
  dropout: 0.0
  target_modules: all-linear  # or names, such as [q_proj, v_proj]
  frozen_dtype: null  # float32; bfloat16 and nf4 (4 bits) are lossy
default_recompute: layer  # a memory budget chooses instead
strategy:
  recompute: ${default_recompute}
callbacks:
  replies:
    _target_: lightning_memopt.recipes.replies.SampleReplies
    count: 3
    max_new_tokens: 64
