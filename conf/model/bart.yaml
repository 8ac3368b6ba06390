_target_: lightning_memopt.recipes.seq2seq.Seq2SeqLM
pretrained: facebook/bart-base  # a name on the Hugging Face Hub, or a folder
config: null
learning_rate: 5.0e-5
weight_decay: 0.01
warmup_steps: 0
schedule: linear
optimizer: null  # AdamW; adamw_8bit is lossy, and keeps a quarter of its state
