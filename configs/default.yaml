# DINOv2-S for descriptors, and ConvNeXt-T to name the patches. Each runs once on an image.
model:
  grid: {image_size: 224, sizes: [32, 64, 128], positions: 7, mirror: false}
  networks:
    main: {backbone: vit_small_patch14_dinov2.lvd142m, resolution: 224, patch_resolution: null}
    object: {backbone: convnext_tiny.fb_in22k_ft_in1k, resolution: 192, patch_resolution: null}
  branches:
    whole: {encoding: average, region: whole, root: false}
    whole-object: {encoding: average, region: whole, root: false, network: object}
    whole-middle: {encoding: average, region: whole, root: false, layer: 0.8}
    vsad: {layer: 0.8, codewords: 64, width: 128, assignments: object}
    vsad-object: {layer: 0.8, codewords: 64, width: 128, network: object, assignments: object}
    fisher: {encoding: fisher, layer: 0.8, codewords: 32, width: 128}
