"""Runs ZeRO on PyTorch alone: stage 1 on its collectives, and stages 2 and 3 and host offload on FSDP2."""
