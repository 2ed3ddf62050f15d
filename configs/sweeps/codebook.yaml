# wandb sweep configs/sweeps/codebook.yaml, after putting your own folder in place of `photos`.
# Trials read the same cached features, so only the first pays for the networks.
method: grid
metric: {name: val/accuracy, goal: maximize}
command: [patchnet, fit, --data.root, photos, "${args}"]
parameters:
  model.branches.presence.codewords: {values: [32, 64, 128]}
  model.branches.presence.width: {values: [64, 128]}
  model.branches.presence.whiten: {values: [0.0, 0.5]}
