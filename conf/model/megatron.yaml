_target_: lightning_memopt.recipes.megatron.MegatronLM
checkpoint: ???  # the folder that Megatron saves to
megatron_args: {}  # those that its files lack, such as +model.megatron_args.vocab_size=50257
# With Megatron's optimizer state its weight decay carries on instead, and its learning rate unless a schedule is set.
learning_rate: 1.0e-4
weight_decay: 0.01
warmup_steps: 0
schedule: constant
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
