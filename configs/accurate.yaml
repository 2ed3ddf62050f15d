# The default with DINOv2-B in place of DINOv2-S.
base: default
model:
  networks:
    main: {backbone: vit_base_patch14_dinov2.lvd142m}
    object: {resolution: 224}
