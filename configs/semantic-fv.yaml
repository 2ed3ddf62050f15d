# Dixit et al.'s semantic Fisher vector over four patch sizes, beside the paper's eleven other rows.
# The paper gives neither image size nor stride: here, 256 pixels and 10 x 10 positions.
model:
  grid: {image_size: 256, sizes: [80, 96, 128, 160], positions: 10, mirror: false}
  networks:
    main: {backbone: resnet18.tv_in1k, resolution: 256, patch_resolution: 128}
  branches: semantic-fv
  head: {kind: svm, cost: 1.0, rank: 4096}
baselines:
  names: [semantic-fv-table]
