import json
import subprocess
import sys

import pytest
import torch
import yaml

from tests.tiny import MODEL, PATCHES


def fit(folder, scenes, devices, **settings):
    """27 training images and 3 test images: neither divides by two."""
    folder.mkdir()
    data = {"root": str(scenes), "test_per_class": 1, "batch_size": 4}
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"model": MODEL, "data": data, **settings}))
    flags = ["--trainer.accelerator", "cpu", "--trainer.devices", str(devices), "--model.cache.dir", "cache"]
    done = subprocess.run(
        [sys.executable, "-m", "patchnet", "fit", "--config", "tiny.yaml", *flags],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    (run,) = folder.glob("runs/*")
    assert done.stdout.count("Next:") == 1 and len(list(run.glob("wandb/offline-*"))) == 1
    return json.loads((run / "metrics.json").read_text()), torch.load(run / "model.ckpt")["state_dict"]


def test_two_ranks_give_the_codebook_and_metrics_of_one(scenes, tmp_path):
    name = "fv/codewords=2/width=3"
    (one, alone), (two, shared) = (fit(tmp_path / str(n), scenes, n, baselines={"names": [name]}) for n in (1, 2))
    torch.testing.assert_close(shared, alone, atol=2e-3, rtol=2e-2)
    assert (two["images"], two["val"]["images"]) == (3, 27)
    for pick in (lambda m: m, lambda m: m["val"], lambda m: m["baselines"][name]):
        assert pick(two)["accuracy"] == pick(one)["accuracy"]
        assert pick(two)["loss"] == pytest.approx(pick(one)["loss"], rel=1e-2)


def test_all_stages_on_two_ranks(scenes, tmp_path):
    baselines = {"names": ["global-fc7", "finetune"], "every_n_epochs": 1, "finetune_epochs": 1}
    stages = {"weak": {"epochs": 1, "patches": PATCHES}, "trainer": {"max_epochs": 2}, "baselines": baselines}
    metrics, _ = fit(tmp_path / "two", scenes, 2, **stages)
    assert [stage["images"] for stage in metrics["stages"].values()] == [3, 3, 3]
    assert set(metrics["baselines"]) == {"probe", "global-fc7", "finetune"}
