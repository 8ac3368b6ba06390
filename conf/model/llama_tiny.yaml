# For bytes.
_target_: lightning_memopt.recipes.causal_lm.CausalLM
pretrained: null
config:
  model_type: llama
  vocab_size: 256
  bos_token_id: 0
  eos_token_id: 0
  max_position_embeddings: ${data.sequence_length}
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
learning_rate: 3.0e-3
weight_decay: 0.1
warmup_steps: 4
schedule: cosine
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
