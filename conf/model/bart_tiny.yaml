# For bytes.
_target_: lightning_memopt.recipes.seq2seq.Seq2SeqLM
pretrained: null
config:
  model_type: bart
  vocab_size: 256
  bos_token_id: 0
  eos_token_id: 0
  forced_eos_token_id: 0
  decoder_start_token_id: 0
  pad_token_id: 1
  max_position_embeddings: 512
  d_model: 64
  encoder_layers: 2
  decoder_layers: 2
  encoder_attention_heads: 4
  decoder_attention_heads: 4
  encoder_ffn_dim: 128
  decoder_ffn_dim: 128
learning_rate: 3.0e-3
weight_decay: 0.01
warmup_steps: 0
schedule: linear
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
