# Built from a config and trained on bytes, so it needs no download.
_target_: lightning_memopt.recipes.causal_lm.CausalLM
pretrained: null
config:
  model_type: gpt2
  vocab_size: 256
  n_positions: ${data.sequence_length}
  n_embd: 64
  n_layer: 2
  n_head: 4
  bos_token_id: 0
  eos_token_id: 0
learning_rate: 3.0e-3
weight_decay: 0.01
warmup_steps: 0
schedule: constant  # or linear, or cosine
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
