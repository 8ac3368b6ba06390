# @package _global_
# The base of a recipe for your own LightningModule.
defaults:
  - override /model: null
  - override /data: null

model:
  _target_: ???
