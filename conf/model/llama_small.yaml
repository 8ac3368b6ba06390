# A Llama of 49M parameters, from scratch, for the tokens of GPT-2.
_target_: lightning_memopt.recipes.causal_lm.CausalLM
pretrained: null
config:
  model_type: llama
  vocab_size: 50257
  bos_token_id: 50256
  eos_token_id: 50256
  max_position_embeddings: ${data.sequence_length}
  hidden_size: 512
  intermediate_size: 1376
  num_hidden_layers: 8
  num_attention_heads: 8
  num_key_value_heads: 4
  tie_word_embeddings: true
learning_rate: 6.0e-4
weight_decay: 0.1
warmup_steps: 100
schedule: cosine
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
