"""ZeRO and offload through DeepSpeed, and what ranks must agree on."""
