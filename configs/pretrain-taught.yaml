# For `pretrain --teacher`: one nearly whole crop of each image, whose windows learn from the teacher's boxes.
base: pretrain
model:
  schedule: {rate: 5.0e-4}
  patches: {sizes: [176, 192, 208, 224, 240, 256], count: 1, resolution: 160, jitter: 0.1}
data: {batch_size: 32}
