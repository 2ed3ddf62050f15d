# All three stages on ResNet-18. A copy becomes the scene-PatchNet; the original stays frozen, as the object-PatchNet.
base: fast
model:
  networks:
    scene: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: null, depth: 2}
  branches:
    whole-scene: {encoding: average, region: whole, root: false, network: scene}
    presence-scene: {encoding: presence, codewords: 96, width: 192, whiten: 0.25, network: scene}
    presence-scene-middle: {encoding: presence, codewords: 96, width: 192, whiten: 0.25, network: scene, layer: 0.8}
  finetune: {backbone: 1.5e-4, patch_loss: 2.0}
weak:
  network: scene
  epochs: 6
  schedule: {rate: 2.0e-4}
  patches: {resolution: 112, sizes: [64, 96, 128, 160, 192], jitter: 0.2}
trainer: {max_epochs: 2}
