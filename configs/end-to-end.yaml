# The default, then fine-tuned.
base: default
trainer: {max_epochs: 3}
