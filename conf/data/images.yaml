_target_: lightning_memopt.recipes.images.ImageData
path: null  # a folder with a folder for each class; null is a sample of drawn stripes
processor: ${model.pretrained}  # null resizes and scales as for ViT
image_size: ${oc.select:model.config.image_size,null}  # null is the processor's
batch_size: 16  # per device
num_workers: 2
validation_path: null  # null holds out a share of `path`
validation_share: 0.05
cache_dir: null  # null is the user's cache
