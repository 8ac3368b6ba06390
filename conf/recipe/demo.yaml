# @package _global_
# distilgpt2 on two CPU processes, with everything on.
default_recompute: layer  # a memory budget chooses instead
strategy:
  strict: true
  recompute: ${default_recompute}
  zero_stage: 2
  offload: optimizer
trainer:
  accelerator: cpu
  devices: 2
  max_steps: 20
  max_epochs: -1
  limit_val_batches: 0
  enable_progress_bar: false
callbacks:
  losses:
    _target_: lightning_memopt.recipes.progress.PrintLoss
    every_n_steps: 5
