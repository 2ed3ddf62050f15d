import csv
import json
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

from patchnet import recipes
from tests.tiny import MODEL, PATCHES

KEYS = {"accuracy", "mean_class_accuracy", "top5_accuracy"}


@pytest.fixture(autouse=True)
def tiny_config(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump({"model": MODEL}))


@pytest.mark.parametrize("recipe", recipes.names())
def test_every_recipe(command, tiny_backbones, scenes, tmp_path, recipe):
    settings, name = recipes.load(recipe), "pretrain" if recipe.startswith("pretrain") else "fit"
    flags = ["--trainer.max_steps", 2] if name == "pretrain" else ["--model.grid.positions", 4]
    if recipe in ("vsad-paper", "patchnet-table"):
        flags += ["--model.grid.sizes", "[128,192]"]
    flags += ["--weak.epochs", 1] * ("weak" in settings) + ["--trainer.max_epochs", 1] * ("trainer" in settings)
    code, out, err = command(
        name, "--config", recipe, "--data.root", scenes, "--data.per_class", 3, "--out", "run", *flags
    )
    assert code == 0, err
    assert {path.name for path in (tmp_path / "run").iterdir()} >= {
        "model.ckpt",
        "config.yaml",
        "metrics.json",
        "report.html",
    }
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    for figures in (metrics, metrics["val"], *metrics["stages"].values(), *metrics["baselines"].values()):
        assert all(0 <= figures[key] <= 1 for key in KEYS)
    assert ("probe" in metrics["baselines"]) == (name == "fit") and "Next:" in out
    assert ("end_to_end" in metrics["stages"]) == recipe.startswith(("end-to-end", "distilled"))


def test_flags_reach_any_setting_and_the_saved_config_repeats_the_run(command, scenes, tmp_path):
    flags = ["--model.branches.vsad.codewords=3", "--model.branches.whole", "null", "--model.head.kind", "svm"]
    flags += ["--model.branches.more.encoding", "vlad", "--model.branches.more.codewords", "2"]
    assert command("fit", "--config", "tiny.yaml", "--data.root", scenes, "--out", "a", *flags)[0] == 0
    assert command("fit", "--config", "a/config.yaml", "--out", "b")[0] == 0
    first, second = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in "ab")
    assert first["code_width"] == second["code_width"] == 3 * 2 * 6 + 2 * 96


def test_runs_without_a_name_never_meet(command, scenes, tmp_path):
    for extra in ([], [], ["--resume"]):
        assert command("fit", "--config", "tiny.yaml", "--data.root", scenes, *extra)[0] == 0
    assert len(list(tmp_path.glob("runs/tiny-*/model.ckpt"))) == 2


def test_without_data_it_says_that_the_scenes_are_synthetic(command):
    code, out, err = command("fit", "--config", "tiny.yaml")
    assert code == 0 and "synthetic" in out and "synthetic" in err


def test_a_pretrained_patchnet_serves_as_a_backbone(command, scenes, tmp_path):
    (tmp_path / "short.yaml").write_text(
        yaml.safe_dump({"model": {"backbone": "test_resnet", "pretrained": False, "patches": PATCHES}})
    )
    assert command("pretrain", "--config", "short.yaml", "--data.root", scenes, "--out", "net")[0] == 0
    assert (
        command(
            "fit",
            "--config",
            "tiny.yaml",
            "--model.networks.main.backbone",
            "net",
            "--data.root",
            scenes,
            "--out",
            "run",
        )[0]
        == 0
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text())["val"]["source"] == "validation split"
    shutil.rmtree(tmp_path / "net")
    assert command("predict", "run", scenes / "park/000.png")[0] == 0


def test_test_leaves_out_what_the_model_was_fitted_on(command, run, scenes, tmp_path):
    code, out, _ = command(
        "test", run.folder, "--data.root", scenes, "--baselines.names", "probe", "--out", "test.json"
    )
    found = json.loads((tmp_path / "test.json").read_text())
    assert code == 0 and "probe" in out and found["images"] == 6
    assert found["loss"] == pytest.approx(run.metrics["loss"], rel=2e-2)
    assert found["baselines"]["probe"]["accuracy"] == run.metrics["baselines"]["probe"]["accuracy"]


def test_all_ten_partitions(command, scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "sun/x")
    for number in range(1, 11):
        for name, shift in (("Training", 0), ("Testing", 5)):
            lines = [f"/x/{c}/{(number + shift + k) % 11:03}.png" for c in ("park", "garden") for k in range(4)]
            (tmp_path / f"sun/{name}_{number:02}.txt").write_text("\n".join(lines))
    code, out, _ = command("fit", "--config", "tiny.yaml", "--data.root", "sun", "--all_partitions", "--out", "run")
    each = [json.loads(path.read_text())["accuracy"] for path in tmp_path.glob("run/*/metrics.json")]
    assert code == 0 and len(each) == 10 and "±" in out
    assert json.loads((tmp_path / "run/metrics.json").read_text())["accuracy"] == pytest.approx(sum(each) / 10)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data.root nowhere", "nothing at nowhere"),
        ("--config nonesuch", "the recipes are"),
        ("--config pretrain", "not a recipe of fit"),
        ("--data.rot x", "data.rot"),
        ("--data.batch_size many", "data.batch_size"),
        ("--model.grid.sizes [999]", "Patch sizes"),
        ("--model.branches.vsad.codewrds 3", "no setting 'codewrds'"),
        ("--model.branches.vsad.codewords many", "codewords"),
        ("--model.branches.vsad.network other", "names the network"),
        ("--model.networks.main.backbone resnet19", "Unknown backbone"),
        ("--model.branches.vsad.encoding vsda", "encoding must be one of"),
        ("--trainer.logger lightning.pytorch.loggers.MLFlowLogger", "mlflow"),
        ("--trainer.precision 64", "precision"),
        ("--trainer.accelerator abacus", "accelerator"),
        ("--weak.network other", "weak.network"),
        ("--out tiny.yaml", "never overwritten"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, scenes, tmp_path, words, message):
    code, out, err = command("fit", "--config", "tiny.yaml", "--data.root", scenes, "--out", "run", *words.split())
    assert code == 2 and not out and err.count("\n") == 1 and message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["fit", "pretrain", "test", "predict", "embed", "explain", "export"])
def test_help_is_short(command, capsys, name):
    with pytest.raises(SystemExit) as stop:
        command(name, "--help")
    assert stop.value.code == 0 and 5 < capsys.readouterr().out.count("\n") < 150


@pytest.mark.parametrize("words", [[], ["fit"], ["pretrain"], ["test"], ["predict"]])
def test_help_imports_no_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "patchnet", *words, "--help"], capture_output=True, text=True
    )
    assert "usage: patchnet" in done.stdout and " torch\n" not in done.stderr


def test_print_config_gives_a_recipe(command, capsys):
    with pytest.raises(SystemExit):
        command("fit", "--config", "fast", "--model.finetune.head", "1e-3", "--print_config")
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert model["finetune"]["head"] == 0.001 and list(model["branches"]) == ["whole", "presence", "presence-middle"]


def printed(command, capsys, *words):
    with pytest.raises(SystemExit):
        command(*words, "--print_config")
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    "empty", ["model:", "trainer:", "baselines:", "data:\nweak:", "model:\n  networks:\n  branches:\n  head:"]
)
def test_an_empty_section_changes_nothing(command, capsys, tmp_path, empty):
    (tmp_path / "own.yaml").write_text(f"base: fast\n{empty}\n")
    assert printed(command, capsys, "--config", "own.yaml") == printed(command, capsys, "fit", "--config", "fast.yaml")


@pytest.mark.parametrize(
    ("text", "message"), [("model: fast", "base: fast"), ("data: {seed: 1}\ndata: {}", "data stands twice")]
)
def test_a_file_that_could_mean_two_things_says_so(command, tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    code, _, err = command("fit", "--config", "own.yaml")
    assert code == 2 and message in err


def test_a_config_of_the_first_release_opens(command, capsys, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "model: {finetune: {refit_head: on, backbone: 1e-4}}\nwandb: {name: 1e-4, project: 2024}\ndata: {check: true}"
    )
    found = printed(command, capsys, "--config", "config.yaml", "--seed_everything", 7)
    assert (found["wandb"]["name"], found["wandb"]["project"]) == ("1e-4", "2024")
    assert (found["model"]["finetune"]["backbone"], found["model"]["seed"]) == (1e-4, 7)
    assert "patches" in printed(command, capsys, "--config", "pretrain")["model"]


def test_an_optimiser_and_a_scheduler_by_flag(command, scenes, tmp_path):
    flags = (
        "--optimizer SGD --optimizer.lr 0.02 --lr_scheduler StepLR --lr_scheduler.step_size 1 --trainer.max_epochs 2"
    )
    flags += " --trainer.callbacks LearningRateMonitor --trainer.logger CSVLogger --trainer.logger.save_dir logs"
    code, _, err = command("--config", "tiny.yaml", "--data.root", scenes, "--out", "a", *flags.split())
    assert code == 0, err
    with next(tmp_path.glob("logs/**/metrics.csv")).open() as file:
        rates = [float(row["lr-SGD/codebook"]) for row in csv.DictReader(file) if row["lr-SGD/codebook"]]
    assert rates == pytest.approx([0.02, 0.002])
    assert command("--config", "a/config.yaml", "--out", "b")[0] == 0


@pytest.mark.parametrize("rank", ["0", "3"])
def test_running_out_of_memory_is_one_line_on_any_rank(command, scenes, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr("patchnet.pipeline.runs.fit", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    code, _, err = command("fit", "--config", "tiny.yaml", "--data.root", scenes)
    assert code == 2 and err.count("\n") == 1 and "Out of memory" in err and ("(rank 3)" in err) == (rank == "3")


def test_flags_alone_imply_their_command(command, capsys):
    assert "branches" in printed(command, capsys, "--config", "fast")["model"]
    assert printed(command, capsys, "--config", "pretrain")["model"]["patches"]["count"] == 4
    assert printed(command, capsys, "--teacher", "run")["model"]["patches"]["count"] == 1
