# @package _global_
# Your own LightningModule: choose it with `model=`, or make this the base of a recipe.
defaults:
  - override /model: null
  - override /data: null

model:
  _target_: ???
