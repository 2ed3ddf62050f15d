"""Models and data small enough for tests."""

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from patchnet import SceneClassifier
from patchnet import fit as fit_run
from patchnet.recipes import merged

ONE_DEVICE = {"accelerator": "cuda" if torch.cuda.is_available() else "cpu", "devices": 1, "precision": 32}
NETWORK = {"backbone": "test_resnet", "pretrained": False, "resolution": 64, "patch_resolution": 32}
MODEL = {
    "grid": {"image_size": 64, "sizes": [32, 48], "positions": 3, "mirror": False},
    "networks": {"main": NETWORK},
    "branches": {"whole": {"encoding": "average", "region": "whole"}, "vsad": {"codewords": 4, "width": 6}},
}
PATCHES = {"image_size": 64, "sizes": [32, 48], "count": 2, "resolution": 32}


def classifier(**changes):
    torch.manual_seed(0)
    return SceneClassifier(**merged(MODEL, changes))


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**{**ONE_DEVICE, **quiet, "enable_model_summary": False, **options})


def tinted(count, seed):
    """Noise, with a little more of the colour that is its class."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    images = 0.5 * torch.rand(count, 3, 8, 8, generator=generator) + 0.2 * torch.eye(3)[labels, :, None, None]
    return TensorDataset(torch.nn.functional.interpolate(images, size=64), labels)


class OwnData(LightningDataModule):
    """A user's DataModule, which knows nothing of patchnet."""

    def __init__(self):
        super().__init__()
        self.train, self.val, self.test = tinted(24, 0), tinted(9, 1), tinted(12, 2)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=8)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=8)


def weights(module):
    return {key: value.cpu().clone() for key, value in module.state_dict().items() if "training_state" not in key}


def changed(before, module):
    now = module.state_dict()
    return {key for key, value in before.items() if not torch.equal(value, now[key].cpu())}


def quick_fit(model, data, out, epochs=0, **options):
    """A run without wandb."""
    return fit_run(
        model,
        data,
        out,
        trainer={**ONE_DEVICE, "max_epochs": epochs, **options.pop("trainer", {})},
        wandb=False,
        **options,
    )
