_target_: lightning_memopt.recipes.causal_lm.CausalLM
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # a name on the Hugging Face Hub, or a folder
config: null
learning_rate: 1.0e-4
weight_decay: 0.01
warmup_steps: 0
schedule: constant  # or linear, or cosine
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
