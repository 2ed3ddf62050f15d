# The default, with SigLIP's last three blocks fine-tuned. The middle-layer branches stay on frozen blocks.
base: default
model:
  networks:
    main: {depth: 3}
  finetune: {backbone: 2.0e-5, patch_loss: 2.0}
trainer: {max_epochs: 2}
