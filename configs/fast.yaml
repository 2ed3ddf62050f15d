# One pass of ResNet-18 over each image.
model:
  grid: {image_size: 256, sizes: [32, 64, 128], positions: 7, mirror: false}
  networks:
    main: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: null}
  branches:
    whole: {encoding: average, region: whole, root: false}
    presence: {encoding: presence, codewords: 96, width: 192, whiten: 0.25}
    presence-middle: {encoding: presence, layer: 0.8, codewords: 96, width: 192, whiten: 0.25}
