defaults:
  - _self_
  - model: distilgpt2
  - data: text
  - strategy: memopt
  - trainer: default
  - callbacks: default
  - recipe: finetune
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
run_dir: runs/${hydra:runtime.choices.recipe}  # the same command again carries on from here; it may be a URL
ckpt_path: null  # another checkpoint to start from, saved on any number of devices
trust_checkpoint: false  # true unpickles the objects in a checkpoint, which can run any code
save_every_minutes: 10  # how much a job that is killed can lose
export_dir: null  # a folder for from_pretrained, written when training ends
optimized_metric: null  # a logged metric, or a list of them, that each job returns to Hydra's sweeper

hydra:
  run:
    dir: ${on_disk:${run_dir},.}
  sweep:
    dir: ${on_disk:${run_dir}}
    subdir: ${swept:${hydra.overrides.task}}
  output_subdir: null  # the run saves its resolved config, once it is known to overwrite no other run's
  job:
    chdir: false
  callbacks:
    one_folder:
      _target_: lightning_memopt.cli.launching.OneFolder
  help:
    app_name: memopt train
