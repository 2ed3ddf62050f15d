"""Lightning callbacks and the wandb logger."""

from patchnet.callbacks.baselines import Baselines

__all__ = ["Baselines"]
