# A short modern schedule: AdamW under a cosine, from ImageNet weights.
model:
  backbone: resnet18.tv_in1k
  pretrained: true
trainer: {max_epochs: 4}
