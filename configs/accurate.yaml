# The default with DINOv2-B beside it, whose patches are named by SigLIP's words.
base: default
model:
  networks:
    second: {backbone: vit_base_patch14_dinov2.lvd142m, resolution: 224, patch_resolution: null}
  branches:
    whole-second: {encoding: average, region: whole, root: false, network: second}
    presence-second: {encoding: presence, network: second, layer: 0.8, codewords: 64, width: 128, whiten: 0.25}
    presence-second-last: {encoding: presence, network: second, codewords: 64, width: 128, whiten: 0.25}
