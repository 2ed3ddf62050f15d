# Dixit et al.'s semantic Fisher vector over four patch sizes, beside the paper's eleven other rows.
# The paper gives neither image size nor stride: here, 512 pixels and 10 x 10 positions. On a smaller image the patches
# overlap so much that a whole bag falls to one Gaussian, and the code then loses what sets the scene apart.
model:
  grid: {image_size: 512, sizes: [80, 96, 128, 160], positions: 10, mirror: false}
  networks:
    main: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: 96}
  branches: semantic-fv
  head: {kind: svm, cost: 1.0, rank: 4096}
baselines:
  names: [semantic-fv-table]
