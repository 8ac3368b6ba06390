"""Activation checkpointing: drops what a block saves for the backward pass, and checks the replay."""
