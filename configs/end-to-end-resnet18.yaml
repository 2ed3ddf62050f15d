# All three stages on ResNet-18: a copy becomes the scene-PatchNet, and the original stays the object-PatchNet.
base: vsad-resnet18
model:
  networks:
    scene: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: 112}
  branches:
    whole-scene: {encoding: average, region: whole, root: false, network: scene}
    vsad-scene: {codewords: 256, width: 100, network: scene}
    vsad-scene-middle: {codewords: 256, width: 100, network: scene, layer: 0.8}
weak:
  network: scene
  epochs: 4
  patches: {resolution: 112, sizes: [64, 96, 128, 160, 192, 224]}
trainer: {max_epochs: 2}
