# A frozen ResNet-18, run once for each of three patch sizes.
base: fast
model:
  grid: {sizes: [64, 128, 192]}
  networks:
    main: {patch_resolution: 112}
