import shutil

import pytest
import yaml
from lightning.pytorch import Callback

from datamodules import DensePatchDataModule
from patchnet import PatchNetError
from tests.tiny import MODEL, classifier, quick_fit

THEIRS = ("wandb/their-run/log.txt", "progress/notes.txt")


class Then(Callback):
    def __init__(self, act):
        self.act = act

    def on_train_epoch_end(self, *_):
        self.act()


@pytest.mark.parametrize("fails", [True, False])
def test_a_run_removes_only_what_it_made(command, scenes, tmp_path, fails):
    text = "# mine\n" + yaml.safe_dump({"model": MODEL, "data": {"root": str(scenes)}})
    for name, content in {"config.yaml": text, **dict.fromkeys(THEIRS, "mine")}.items():
        (tmp_path / "exp" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "exp" / name).write_text(content)
    flags = ["--model.branches.late.encoding", "vlad", "--model.branches.late.codewords", "5000"] * fails
    assert command("fit", "--config", "exp/config.yaml", "--out", "exp", "--resume", *flags)[0] == 2 * fails
    assert [(tmp_path / "exp" / name).read_text() for name in ("config.yaml", *THEIRS)] == [text, "mine", "mine"]
    assert ({path.name for path in (tmp_path / "exp").iterdir()} == {"config.yaml", "wandb", "progress"}) == fails


@pytest.mark.parametrize("finished", [True, False])
def test_a_resumed_run_needs_the_same_images_and_labels(scenes, tmp_path, finished):
    def start(root, act=lambda: None):
        data = DensePatchDataModule(root)
        return quick_fit(classifier(), data, tmp_path / "run", 1, resume=True, trainer={"callbacks": [Then(act)]})

    if finished:
        start(scenes)
    else:
        with pytest.raises(ZeroDivisionError):
            start(scenes, lambda: 1 / 0)
    moved, relabelled, added = (shutil.copytree(scenes, tmp_path / name) for name in "abc")
    (relabelled / "park/000.png").rename(relabelled / "harbour/100.png")
    (added / "park").rename(added / "yard")
    for root in (relabelled, added):
        with pytest.raises(PatchNetError, match="other images or labels"):
            start(root)
    assert start(moved).metrics["images"] == 6


def test_one_run_at_a_time_in_a_folder(scenes, tmp_path):
    def start(act):
        return quick_fit(
            classifier(), DensePatchDataModule(scenes), tmp_path, 1, resume=True, trainer={"callbacks": [Then(act)]}
        )

    def second():
        with pytest.raises(PatchNetError, match="Another process"):
            start(lambda: None)
        refused.append(True)

    refused = []
    assert start(second).metrics["images"] == 6 and refused


def test_a_test_never_overwrites_a_runs_own_figures(command, run, scenes):
    before = (run.folder / "metrics.json").read_text()
    code, _, err = command("test", run.folder, "--data.root", scenes, "--out", run.folder / "metrics.json")
    assert code == 2 and "never overwritten" in err and (run.folder / "metrics.json").read_text() == before
