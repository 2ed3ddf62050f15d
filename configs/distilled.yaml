# `default` teaches a small network, on the labelled photographs and on those in --data.unlabelled.
base: fast
model:
  grid: {image_size: 160, sizes: [32, 64, 96], positions: 5}
  networks:
    main: {resolution: 160}
weak:
  teacher: default
  epochs: 4
  schedule: {rate: 5.0e-4}
  patches: {sizes: [176, 192, 208, 224, 240, 256], count: 1, resolution: 160, jitter: 0.1}
data: {batch_size: 32}
trainer: {max_epochs: 2}
baselines: {names: [fast]}
