_target_: lightning_memopt.recipes.pairs.PairData
path: null  # a file, a folder or a pattern; null is a sample made from the language reference that Python ships
tokenizer: ${model.pretrained}  # null reads bytes
source_column: source
target_column: target
source_length: 512  # longer texts are cut
target_length: 128
batch_size: 4  # per data-parallel group
format: null  # jsonl, csv or parquet; null goes by each file's suffix
validation_path: null  # null holds out the end of `path`
validation_share: 0.05
cache_dir: null  # null is the user's cache
