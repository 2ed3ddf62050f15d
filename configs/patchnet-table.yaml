# Wang et al.'s table. The scene-PatchNet is trained here, on the data's own images; to bring one instead, pass
# --model.networks.scene.backbone RUN --weak.epochs 0.
model:
  grid: {image_size: 256, sizes: [64, 80, 96, 112, 128, 144, 160, 176, 192], positions: 10, mirror: true}
  networks:
    object: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: 128}
    scene: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: 128}
  branches: hybrid-vsad
  head: {kind: svm, cost: 1.0}
weak: {network: scene, epochs: 4}
baselines:
  names: [patchnet-table]
