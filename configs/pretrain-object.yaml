# Wang et al.'s object-PatchNet, for ImageNet. The paper's network is BN-Inception, which timm lacks, and it names no
# last step or weight decay. A batch is 256 patches on one device; divide batch_size by the number of devices.
model:
  backbone: resnet18
  pretrained: false
  schedule: {optimiser: sgd, rate: 0.01, weight_decay: 0.0005, decay_every: 200000, smoothing: 0}
  patches: {count: 4, resolution: 128}
data: {batch_size: 64, val_fraction: 0.01}
trainer: {max_epochs: -1, max_steps: 700000}
