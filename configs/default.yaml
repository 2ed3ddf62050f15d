# One pass of SigLIP 2 over each image. Its words name the patches, and it reads the class names.
model:
  grid: {image_size: 224, sizes: [32, 64, 128], positions: 7, mirror: false}
  networks:
    main: {backbone: ViT-B-16-SigLIP2.webli, resolution: 224, patch_resolution: null}
  branches:
    whole: {encoding: average, region: whole, root: false}
    presence: {encoding: presence, codewords: 128, width: 128, whiten: 0.25}
    presence-middle: {encoding: presence, layer: 0.8, codewords: 64, width: 128, whiten: 0.25}
    presence-early: {encoding: presence, layer: 0.55, codewords: 64, width: 128, whiten: 0.25}
