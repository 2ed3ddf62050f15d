# Wang et al.'s scene-PatchNet, for Places.
base: pretrain-object
model:
  schedule: {decay_every: 350000}
trainer: {max_steps: 1200000}
