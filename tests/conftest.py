import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
for name in ("WANDB_MODE", "WANDB_PROJECT", "WANDB_SWEEP_ID", "WANDB_DIR", "WANDB_RUN_ID"):
    os.environ.pop(name, None)

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    for name in ("PATCHNET_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("own"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Three class folders of eleven images."""
    from datamodules.scenes import write_scenes

    return write_scenes(tmp_path_factory.mktemp("private-photos"), 11, classes=3)


@pytest.fixture(scope="session")
def run(scenes, tmp_path_factory, private_folders):
    """A finished closed-form run of a tiny model, for tests that only read it."""
    from datamodules import DensePatchDataModule
    from patchnet import fit
    from tests.tiny import ONE_DEVICE, classifier

    return fit(
        classifier(), DensePatchDataModule(scenes), tmp_path_factory.mktemp("run"), trainer=ONE_DEVICE, wandb=False
    )


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in a folder of its own, and gives the exit code, stdout and stderr."""
    from patchnet.cli import main

    monkeypatch.chdir(tmp_path)

    def call(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    from tests.image_text import write_model

    return write_model(tmp_path_factory.mktemp("siglip"))


@pytest.fixture
def tiny_backbones(monkeypatch, siglip):
    """Every name gives a tiny random network of its family, and nothing is downloaded."""
    from patchnet.backbones import loading

    real = loading.from_timm

    def tiny(name, pretrained, weights, resolution):
        family = next((kind for kind in ("vit", "convnext") if kind in name), "resnet")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return real(f"test_{family}", False, None, resolution)

    monkeypatch.setattr(loading, "from_timm", tiny)
    monkeypatch.setattr(loading, "from_open_clip", lambda _, *rest, real=loading.from_open_clip: real(siglip, *rest))
