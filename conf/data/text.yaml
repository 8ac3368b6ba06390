# Text, with the tokenizer of the pretrained model.
defaults:
  - corpus
  - _self_

tokenizer: ${model.pretrained}
