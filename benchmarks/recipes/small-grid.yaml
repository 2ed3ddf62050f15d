# Lay it over a recipe, with a second --config, for three patch sizes at a lower resolution.
model:
  grid: {sizes: [64, 128, 192], positions: 7, mirror: false}
  networks:
    object: {patch_resolution: 96, resolution: 192}
    scene: {patch_resolution: 96, resolution: 192}
weak:
  patches: {resolution: 96}
