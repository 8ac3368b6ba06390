defaults:
  - _self_
  - model: distilgpt2
  - data: text
  - strategy: memopt
  - trainer: default
  - callbacks: default
  - recipe: finetune

seed: 0
run_dir: runs/${hydra:runtime.choices.recipe}
ckpt_path: null  # a checkpoint to resume from, saved on any number of devices

hydra:
  run:
    dir: ${run_dir}
  job:
    chdir: false
