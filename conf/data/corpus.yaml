# Text for a model that names no tokenizer.
_target_: lightning_memopt.recipes.text.TextData
path: null  # a file, a folder or a pattern; null is the language reference that Python ships
tokenizer: ???  # a name on the Hugging Face Hub, or a folder; null reads bytes
sequence_length: 128
batch_size: 2  # per device
column: text  # of a table
format: null  # text, jsonl, csv or parquet; null goes by each file's suffix
validation_path: null  # null holds out the end of `path`
validation_share: 0.05
cache_dir: null  # null is the user's cache
