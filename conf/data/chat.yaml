_target_: lightning_memopt.recipes.chat_data.ChatData
path: null  # a file, a folder or a pattern; null is a sample made from the language reference that Python ships
tokenizer: ${model.pretrained}  # null reads bytes
chat_template: null  # the tokenizer's own; or plain, or a file of Jinja
sequence_length: 1024  # longer conversations are cut
skip_too_long: false  # leave out a row whose whole answer would be cut, instead of stopping
packing: false  # fill each row with several conversations, instead of padding it
batch_size: 4  # per device
shuffle: true
format: null  # jsonl, csv or parquet; null goes by each file's suffix
validation_path: null  # null holds out the end of `path`
validation_share: 0.05
cache_dir: null  # null is the user's cache
