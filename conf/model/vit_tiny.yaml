_target_: lightning_memopt.recipes.vit.ImageClassifier
pretrained: null
config:
  model_type: vit
  image_size: 32
  patch_size: 8
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
learning_rate: 1.0e-3
weight_decay: 0.01
warmup_steps: 0
schedule: cosine
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
