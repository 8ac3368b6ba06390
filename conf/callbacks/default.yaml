checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${run_dir}/checkpoints
  filename: last
  enable_version_counter: false
  every_n_train_steps: null
export:
  _target_: lightning_memopt.recipes.export.ExportPretrained
  folder: ${export_dir}
