# A frozen ResNet-18, run once for each of three patch sizes.
model:
  grid: {image_size: 256, sizes: [64, 128, 192], positions: 7, mirror: false}
  networks:
    main: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: 112}
  branches:
    whole: {encoding: average, region: whole, root: false}
    vsad: {codewords: 256, width: 100}
    vsad-middle: {codewords: 256, width: 100, layer: 0.8}
