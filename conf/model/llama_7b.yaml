# The shape of Llama 2 7B, from scratch.
_target_: lightning_memopt.recipes.causal_lm.CausalLM
pretrained: null
config:
  model_type: llama
  vocab_size: 32000
  max_position_embeddings: 4096
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
learning_rate: 3.0e-4
weight_decay: 0.1
warmup_steps: 2000
schedule: cosine
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
