# `default` teaches DINOv2-S at a low resolution, on the labelled photographs and on those in --data.unlabelled.
model:
  grid: {image_size: 154, sizes: [28, 56, 98], positions: 5, mirror: false}
  networks:
    main: {backbone: vit_small_patch14_dinov2.lvd142m, resolution: 154, patch_resolution: null}
  branches:
    whole: {encoding: average, region: whole, root: false}
    presence: {encoding: presence, codewords: 96, width: 96, whiten: 0.25}
    presence-middle: {encoding: presence, layer: 0.8, codewords: 48, width: 96, whiten: 0.25}
weak:
  teacher: default
  epochs: 2
  schedule: {rate: 1.0e-4, depth: 4}
  patches: {image_size: 154, sizes: [112, 126, 140, 154], count: 1, resolution: 154, jitter: 0.1}
data: {batch_size: 32}
trainer: {max_epochs: 2}
baselines: {names: [fast]}
