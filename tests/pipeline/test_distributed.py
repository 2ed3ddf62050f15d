import json
import os
import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.utilities import rank_zero_only

from datamodules.scenes import write_scenes
from patchnet.pipeline.trainers import Trainers
from tests.tiny import MODEL, PATCHES


def fit(folder, scenes, command=None, **settings):
    """On two ranks or, by `command`, in this process. 27 training images and 3 test images: neither divides by two."""
    folder.mkdir()
    data = {"root": str(scenes), "test_per_class": 1, "batch_size": 4, **settings.pop("data", {})}
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"model": MODEL, "data": data, **settings}))
    words = ["fit", "--config", "tiny.yaml", "--model.cache.dir", "cache", "--trainer.accelerator", "cpu"]
    words += ["--trainer.precision", "32", "--trainer.devices", "1" if command else "2"]
    with chdir(folder):
        if command:
            code, out, err = command(*words)
        else:
            done = subprocess.run(
                [sys.executable, "-m", "patchnet", *words], capture_output=True, text=True, timeout=240
            )
            code, out, err = done.returncode, done.stdout, done.stderr
    assert code == 0, err
    (run,) = folder.glob("runs/*")
    assert out.count("Next:") == 1 and len(list(run.glob("wandb/offline-*"))) == 1
    return json.loads((run / "metrics.json").read_text()), torch.load(run / "model.ckpt")["state_dict"]


def test_two_ranks_give_the_codebook_and_metrics_of_one(scenes, tmp_path, command):
    name = "fv/codewords=2/width=3"
    one, alone = fit(tmp_path / "one", scenes, command, baselines={"names": [name]})
    two, shared = fit(tmp_path / "two", scenes, baselines={"names": [name]})
    torch.testing.assert_close(shared, alone, atol=2e-3, rtol=2e-2)
    assert (two["images"], two["val"]["images"]) == (3, 27)
    for pick in (lambda m: m, lambda m: m["val"], lambda m: m["baselines"][name]):
        assert pick(two)["accuracy"] == pick(one)["accuracy"]
        assert pick(two)["loss"] == pytest.approx(pick(one)["loss"], rel=1e-2)


@pytest.mark.parametrize("taught", [False, True])
def test_all_stages_on_two_ranks(scenes, run, tmp_path, taught):
    baselines = {"names": ["global-fc7", "finetune"], "every_n_epochs": 1, "finetune_epochs": 1}
    stages = {"weak": {"epochs": 1, "patches": PATCHES}, "trainer": {"max_epochs": 2}, "baselines": baselines}
    if taught:
        stages["weak"]["teacher"] = str(run.folder)
        stages["data"] = {"unlabelled": str(write_scenes(tmp_path / "more", 12, classes=3))}
    metrics, _ = fit(tmp_path / "two", scenes, **stages)
    assert [stage["images"] for stage in metrics["stages"].values()] == [3, 3, 3]
    assert set(metrics["baselines"]) == {"probe", "global-fc7", "finetune", *["teacher"] * taught}
    assert metrics.get("unlabelled", {}).get("used") == (6 if taught else None)  # 3 new, and 3 in no split


STOCK = """
import torch
from torch.utils.data import DataLoader, TensorDataset
from tests.tiny import OwnData, classifier, trainer

model, two = classifier(), {"accelerator": "cpu", "devices": 2}
trainer(max_epochs=1, **two).fit(model, OwnData())
images = OwnData().test[:7][0]
labels = model(images).argmax(1)
labels[5:] = (labels[5:] + 1) % 3
print(trainer(**two).test(model, DataLoader(TensorDataset(images, labels), 2), verbose=False)[0]["test/accuracy"])
"""


def test_a_stock_trainer_counts_each_image_once(tmp_path):
    (tmp_path / "stock.py").write_text(STOCK)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(
        [sys.executable, "stock.py"], cwd=tmp_path, env=environment, text=True, timeout=240
    )
    assert [float(word) for word in re.findall(r"0\.\d{4}", printed)] == pytest.approx([5 / 7] * 2, abs=1e-3)


def test_torchrun_inside_a_slurm_job_gives_each_process_its_own_rank(monkeypatch):
    slurm = {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "a", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    torchrun = {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "LOCAL_RANK": "1", "GROUP_RANK": "0", "WORLD_SIZE": "2"}
    for name, value in (slurm | torchrun).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.fabric.Fabric.launch", lambda _: None)
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # which the Trainer sets for the whole process
    assert Trainers({"accelerator": "cpu", "devices": 2}).first.global_rank == 1
