# Wang et al.'s hybrid VSAD: 1,800 true crops through a scene and an object network.
# Bring Places365 weights with --model.networks.scene.weights FILE; without them both networks are ImageNet's.
model:
  grid: {image_size: 256, sizes: [64, 80, 96, 112, 128, 144, 160, 176, 192], positions: 10, mirror: true}
  networks:
    scene: {backbone: resnet18.tv_in1k, patch_resolution: 128, crops: true}
    object: {backbone: resnet18.tv_in1k, patch_resolution: 128, crops: true}
  branches:
    scene: {network: scene, assignments: object, codewords: 256, width: 100}
    object: {network: object, assignments: object, codewords: 256, width: 100}
  head: {kind: svm, cost: 1.0}
