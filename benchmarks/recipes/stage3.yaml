# Stage 3 by itself. Until it starts, the copy equals the original, so stage 2 has the features of `fast`.
base: fast
model:
  networks:
    scene: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: null, depth: 2}
  branches:
    whole-scene: {encoding: average, region: whole, root: false, network: scene}
    vsad-scene: {codewords: 64, width: 100, network: scene}
    vsad-scene-middle: {codewords: 64, width: 100, network: scene, layer: 0.8}
  finetune: {backbone: 2.0e-4, patch_loss: 3.0, codebook: 0, projection: 0, assignments: 0}
trainer: {max_epochs: 2, precision: bf16-mixed}
