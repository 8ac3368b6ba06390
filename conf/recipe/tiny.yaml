# @package _global_
# The demo with a tiny model, which needs no download.
defaults:
  - demo
  - override /model: tiny
