import json
import os
import subprocess
import sys
from itertools import chain

import pytest
import wandb
import yaml

from datamodules import DensePatchDataModule
from patchnet import fit, recipes
from patchnet.callbacks.tracking import RunLogger
from patchnet.settings import Tracking
from tests import offline_run
from tests.tiny import MODEL, ONE_DEVICE, PATCHES, classifier


def test_one_offline_run_holds_all_stages_and_nothing_private(command, scenes, tmp_path):
    (tmp_path / "secret-config.yaml").write_text(
        yaml.safe_dump({"model": MODEL, "weak": {"epochs": 1, "patches": PATCHES}})
    )
    flags = [
        "--trainer.max_epochs",
        1,
        "--trainer.log_every_n_steps",
        1,
        "--model.cache.dir",
        tmp_path / "secret-cache",
        *("--wandb.group", "rooms", "--wandb.tags", "[a,b]", "--wandb.name", "1e-4"),
    ]
    assert (
        command("fit", "--config", "secret-config.yaml", "--data.root", scenes, "--out", "secret-run", *flags)[0] == 0
    )
    (path,) = tmp_path.glob("secret-run/wandb/offline-*/*.wandb")
    logged = dict(chain(*(row.items() for row in offline_run.history(path))))
    metrics = json.loads((tmp_path / "secret-run/metrics.json").read_text())
    assert logged["test/accuracy"] == metrics["accuracy"] and logged["val/accuracy"] == metrics["val"]["accuracy"]
    curves = {
        "weak/step",
        "weak/train/patch_accuracy",
        "weak/val/accuracy",
        "weak/val/loss",
        "end_to_end/val/accuracy",
        "end_to_end/step",
        "end_to_end/train/loss",
    }
    assert curves | {"seconds/closed_form", "baselines/probe/accuracy"} <= set(logged)
    assert {key.split(".")[0] for key in logged} >= {"results", "per_class", "confusion_table"}
    (run,) = [record.run for record in offline_run.records(path) if record.HasField("run")]
    assert json.loads({item.key: item.value_json for item in run.config.update}["model"])["grid"]["positions"] == 3
    assert (run.run_group, list(run.tags), run.display_name) == ("rooms", ["a", "b"], "1e-4")
    assert recipes.load(tmp_path / "secret-run/config.yaml")["wandb"]["name"] == "1e-4"
    assert {key for key in logged if key.startswith("end_to_end/") and "accuracy" in key} == {
        f"end_to_end/{name}accuracy" for name in ("train/", "val/", "val/mean_class_", "val/top5_")
    }
    sent = [path, *(file for file in (path.parent / "files").rglob("*") if file.is_file())]
    assert {file.suffix for file in sent} == {".wandb", ".json"}
    for private in (scenes.name, "secret", "000.png", ".ckpt", str(tmp_path)):
        assert not any(private.encode() in file.read_bytes() for file in sent)


def test_photographs_and_the_model_on_a_flag(scenes, tmp_path):
    fit(classifier(), DensePatchDataModule(scenes), tmp_path, trainer=ONE_DEVICE, wandb={"images": True, "model": True})
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert list(path.parent.glob("files/media/images/mistakes*"))
    assert "model" in [record.artifact.type for record in offline_run.records(path)]


@pytest.mark.parametrize(
    ("project", "environment", "modes"),
    [
        (None, {}, ["offline"]),
        ("mine", {}, ["online", "offline"]),
        (None, {"WANDB_PROJECT": "mine"}, ["online", "offline"]),
        ("mine", {"WANDB_MODE": "offline"}, ["offline"]),
    ],
)
def test_online_only_when_asked_and_never_with_a_prompt(monkeypatch, tmp_path, project, environment, modes):
    tried = []

    def init(mode, **_):
        tried.append(mode)
        assert not sys.stdin.isatty()
        if mode == "online":
            raise wandb.errors.UsageError("no key")

    monkeypatch.setattr(wandb, "init", init)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    RunLogger(Tracking(project), tmp_path, "id", {})
    assert tried == modes


def test_sweep_trials_side_by_side_get_their_own_folders_and_share_features(scenes, tmp_path):
    sweep = yaml.safe_load((recipes.folder() / "sweeps/codebook.yaml").read_text())
    assert sweep["metric"]["name"] == "val/accuracy"
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump({"model": {**MODEL, "cache": {"dir": "cache"}}}))
    arguments = [f"--{name}={choice['values'][0]}" for name, choice in sweep["parameters"].items()]
    words = [sys.executable, "-m", "patchnet", "fit", "--config", "tiny.yaml", "--data.root", scenes, *arguments]
    trials = [subprocess.Popen(words, cwd=tmp_path, env={**os.environ, "OMP_NUM_THREADS": "1"}) for _ in range(2)]
    assert [trial.wait() for trial in trials] == [0, 0]
    assert len(list(tmp_path.glob("runs/*/metrics.json"))) == 2
    assert {len(list(folder.iterdir())) for folder in tmp_path.glob("cache/features/*")} == {33}


@pytest.mark.parametrize("broken", ["init", "Table"])
def test_logging_never_costs_a_result(scenes, tmp_path, monkeypatch, caplog, broken):
    def refuse(*_, **__):
        raise PermissionError(13, "Read-only file system")

    monkeypatch.setattr(wandb, broken, refuse)
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    run = fit(classifier(), DensePatchDataModule(scenes), tmp_path, trainer={**ONE_DEVICE, "max_epochs": 1})
    assert json.loads((tmp_path / "metrics.json").read_text()) == run.metrics and "Read-only" in caplog.text
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"
