"""The LightningModules, and the stages that fit them."""
