# Arguments of lightning.Trainer. Add any other with a plus: +trainer.limit_train_batches=10
_target_: lightning.Trainer
accelerator: auto
devices: 1
num_nodes: 1
precision: 32-true
max_steps: -1
max_epochs: 1
accumulate_grad_batches: 1
gradient_clip_val: 1.0
val_check_interval: null
limit_val_batches: null
num_sanity_val_steps: 0
log_every_n_steps: 5
enable_progress_bar: true
enable_model_summary: false
default_root_dir: ${run_dir}
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${run_dir}
  name: logs
