_target_: lightning_memopt.recipes.text.TextData
path: null  # a text file; null is the language reference that Python ships
tokenizer: ${model.pretrained}  # null reads bytes
sequence_length: 128
batch_size: 2  # per device
