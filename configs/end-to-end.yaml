# The default, with DINOv2's last three blocks fine-tuned. The middle-layer branches stay on frozen blocks.
# Weak supervision is off: --weak.epochs would retrain the layers that those branches gain from.
base: default
model:
  networks:
    main: {depth: 3}
  branches:
    vsad-last: {codewords: 64, width: 128, assignments: object}
  finetune: {backbone: 2.0e-5, patch_loss: 2.0}
trainer: {max_epochs: 2}
