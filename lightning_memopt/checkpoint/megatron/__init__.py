"""What Megatron's tensors mean, whichever of its formats holds them."""
