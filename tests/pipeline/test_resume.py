import os
import signal

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import DensePatchDataModule
from patchnet import PatchClassifier, PatchNetError, SceneClassifier, fit
from patchnet.callbacks.resumable import Stopped
from patchnet.pipeline.stages import SceneStages
from tests.tiny import ONE_DEVICE, PATCHES, changed, classifier, weights


class Killed(BaseException):
    pass


class At(Callback):
    """Notes each step, and acts before the one that is given."""

    def __init__(self, kind=None, step=None, act=None):
        self.target, self.act, self.steps = (kind, step), act, []

    def on_train_batch_start(self, trainer, module, *_):
        self.steps.append((type(module), trainer.global_step))
        if self.steps[-1] == self.target:
            self.act(module)


def kill(*_):
    raise Killed


@pytest.fixture(scope="module")
def start(scenes):
    """Two epochs of three steps in stage 1, and again in stage 3."""

    def call(out, callback, workers=0, **options):
        model = classifier(networks={"main": {"depth": 1}}, finetune={"patch_loss": 0.1, "augment": True})
        stages = {
            "weak": {"epochs": 2, "patches": PATCHES},
            "trainer": {**ONE_DEVICE, "max_epochs": 2, "callbacks": [callback]},
        }
        data = DensePatchDataModule(scenes, batch_size=8, workers=workers)
        return fit(model, data, out, **{"resume": True, "wandb": False, **stages, **options})

    return call


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    return start(tmp_path_factory.mktemp("unbroken"), At())


@pytest.mark.parametrize(("kind", "steps_left"), [(PatchClassifier, 9), (SceneClassifier, 3)])
def test_resumed_at_an_epochs_end_equals_the_unbroken_run(start, unbroken, tmp_path, kind, steps_left):
    with pytest.raises(Killed):
        start(tmp_path, At(kind, 4, kill))
    resumed = start(tmp_path, after := At())
    assert len(after.steps) == steps_left and after.steps[0] == (kind, 3)
    assert not changed(weights(unbroken.model), resumed.model) and resumed.model.history == unbroken.model.history
    assert set(resumed.metrics["stages"]) == {"weak", "closed_form", "end_to_end"}


@pytest.mark.parametrize(("step", "steps_left"), [("closed_form", 6), ("end_to_end", 6)])
def test_no_finished_stage_is_redone_and_the_wandb_id_is_kept(start, unbroken, tmp_path, monkeypatch, step, steps_left):
    tracked = {"wandb": step == "end_to_end"}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(SceneStages, step, lambda *_, **__: kill())
        start(tmp_path, At(), **tracked)
    resumed = start(tmp_path, after := At(), **tracked)
    assert len(after.steps) == steps_left and not changed(weights(unbroken.model), resumed.model)
    assert len({path.name for path in tmp_path.glob("wandb/offline-*/*.wandb")}) == tracked["wandb"]


def test_killed_after_the_last_epoch_keeps_the_best_one(start, unbroken, tmp_path):
    class Late(Callback):
        def on_train_end(self, trainer, module):
            if isinstance(module, SceneClassifier):
                kill()

    with pytest.raises(Killed):
        start(tmp_path, Late())
    assert not changed(weights(unbroken.model), start(tmp_path, At()).model)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_within_the_epoch(start, tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(Stopped) as stop:
        start(tmp_path, At(SceneClassifier, 0, lambda _: os.kill(os.getpid(), number)), workers=1)
    assert stop.value.code == 128 + number and signal.getsignal(number) == handler
    start(tmp_path, after := At())
    assert [step for _, step in after.steps] == [1, 2, 3, 4, 5]


def test_the_clock_saves_too(start, tmp_path):
    with pytest.raises(Killed):
        start(tmp_path, At(PatchClassifier, 2, kill), save_minutes=0)
    start(tmp_path, after := At())
    assert after.steps[0] == (PatchClassifier, 2)


@pytest.mark.parametrize(("kind", "stage"), [(PatchClassifier, "weak"), (SceneClassifier, "end_to_end")])
def test_a_non_finite_loss_stops_with_the_last_checkpoint_intact(start, tmp_path, kind, stage):
    with pytest.raises(PatchNetError, match="no longer finite"):
        start(tmp_path, At(kind, 4, lambda module: next(module.parameters()).data.fill_(torch.nan)), save_minutes=0)
    saved = torch.load(tmp_path / f".patchnet/progress/{stage}-last.ckpt", weights_only=True)
    assert saved["global_step"] == 4 and all(x.isfinite().all() for x in saved["state_dict"].values())


def test_a_finished_run_is_read_and_never_overwritten(start, unbroken):
    again = start(unbroken.folder, after := At())
    assert again.metrics == unbroken.metrics and not after.steps
    with pytest.raises(PatchNetError, match="never overwritten"):
        start(unbroken.folder, At(), resume=False)
    with pytest.raises(PatchNetError, match=r"other settings \(weak.epochs"):
        start(unbroken.folder, At(), weak={"epochs": 3, "patches": PATCHES})


def test_a_fisher_branch_shrinks_on_few_images_says_so_and_resumes(scenes, tmp_path):
    def start(callback):
        model = classifier(branches={"fv": {"encoding": "fisher", "codewords": 100, "width": 90}})
        trainer = {**ONE_DEVICE, "max_epochs": 1, "callbacks": [callback]}
        return fit(model, DensePatchDataModule(scenes), tmp_path, resume=True, wandb=False, trainer=trainer)

    with pytest.raises(Killed):
        start(At(SceneClassifier, 1, kill))
    assert "too few images for 100 Gaussians in 90 dimensions, so it has 16" in start(At()).metrics["changes"][0]
    assert SceneClassifier.load_from_checkpoint(tmp_path).model.encoder.widths["fv"] == 16 * 2 * 64
