"""Both LightningModules under a stock Trainer, on a user's own DataModule."""

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import RandomPatchDataModule
from patchnet import PatchClassifier, PatchNet, PatchNetError, SceneClassifier, fit
from tests.tiny import ONE_DEVICE, PATCHES, OwnData, changed, classifier, trainer, weights

PARTS = {
    "head": "model.head.",
    "codebook": ".aggregation.codebook.",
    "projection": ".projection.directions",
    "assignments": ".model.fc.",
    "backbone": ".model.layer4.",
}


class Start(Callback):
    def on_train_start(self, trainer, module):
        self.weights = weights(module)


class WithoutVal(OwnData):
    def val_dataloader(self):
        return []


@pytest.mark.parametrize("part", PARTS)
def test_the_chosen_part_moves_and_no_other(part):
    rates = {name: 1e-2 * (name == part) for name in PARTS}
    model, start = classifier(finetune=rates, networks={"main": {"depth": 1}}), Start()
    trainer(max_epochs=2, callbacks=[start]).fit(model, WithoutVal())
    moved = changed(start.weights, model)
    assert moved and all(PARTS[part] in key and "running" not in key for key in moved)
    assert {key for key, weight in model.named_parameters() if weight.requires_grad} >= moved


def test_training_starts_at_the_closed_form(tmp_path):
    start, closed = Start(), fit(classifier(), OwnData(), tmp_path, trainer=ONE_DEVICE, wandb=False).model
    trainer(max_epochs=1, callbacks=[start]).fit(classifier(), OwnData())
    torch.testing.assert_close(start.weights, weights(closed))


def test_epochs_that_lose_leave_the_starting_point():
    class Ruin(Start):
        def on_train_batch_end(self, trainer, module, *_):
            module.model.head.bias.data[0] += 5

    model, start = classifier(), Ruin()
    trainer(max_epochs=2, callbacks=[start]).fit(model, OwnData())
    assert [entry["epoch"] for entry in model.history] == [0, 1, 2]
    assert not changed(start.weights, model)


def test_frozen_blocks_run_once_however_many_epochs(tmp_path, monkeypatch):
    model, images = classifier(networks={"main": {"depth": 1}}, cache={"dir": str(tmp_path)}), []
    stem = model.model.encoder.networks["main"].backbone.model.conv1[0]
    stem.register_forward_hook(lambda _, inputs, __: images.append(len(inputs[0])))
    trainer(max_epochs=3).fit(model, OwnData())
    assert sum(images) == len(model.model.encoder.frozen_features({"main": 1})) * (24 + 9)


@pytest.mark.parametrize(
    ("finetune", "options"),
    [
        ({"patch_loss": 0.5, "augment": True}, {"accumulate_grad_batches": 2}),
        ({"checkpointing": True}, {"precision": "bf16-mixed"}),
    ],
)
def test_training_options(finetune, options):
    model, start = classifier(finetune=finetune, networks={"main": {"depth": 2}}), Start()
    trainer(max_epochs=1, callbacks=[start], **options).fit(model, WithoutVal())
    assert any(".layer3." in key for key in changed(start.weights, model))
    assert trainer().test(model, OwnData(), verbose=False)[0]["test/accuracy"] > 0.6


def test_both_modules_compile(monkeypatch):
    graphs, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: real(f, backend=lambda graph, _: graphs.append(graph) or graph))
    patch = PatchClassifier("test_resnet", False, schedule={"compile": True}, patches=PATCHES)
    for model in (classifier(finetune={"compile": True}), patch):
        graphs.clear()
        trainer(max_steps=2).fit(model, WithoutVal())
        assert graphs


def test_lightnings_own_checkpoint_opens(tmp_path):
    model, fitter = (
        classifier(finetune={"patch_loss": 1.0}),
        trainer(max_epochs=1, enable_checkpointing=True, default_root_dir=tmp_path),
    )
    fitter.fit(model, WithoutVal())
    images = torch.rand(2, 3, 64, 64)
    assert SceneClassifier.load_from_checkpoint(fitter.checkpoint_callback.best_model_path).predict(
        images
    ) == model.predict(images)


def test_weak_supervision_learns_and_its_checkpoint_is_a_backbone(tmp_path):
    model = PatchClassifier("test_resnet", False, schedule={"rate": 1e-2}, patches=PATCHES)
    fitter = trainer(max_epochs=12)
    fitter.fit(model, OwnData())
    assert fitter.callback_metrics["val/accuracy"] > 0.8 and fitter.callback_metrics["train/patch_accuracy"] > 0.6
    model.save(tmp_path / "model.ckpt")
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(PatchNet(tmp_path).backbone(images), model.eval().backbone(images))


def test_ready_patches_from_our_datamodule(scenes):
    model = PatchClassifier("test_resnet", False)
    trainer(max_epochs=1).fit(model, RandomPatchDataModule(scenes, PATCHES))
    assert model.classes == ["garden", "harbour", "park"] and len(model.history) == 1


def test_normalised_images_are_refused():
    data = OwnData()
    data.train.tensors[0].sub_(0.5).mul_(4)
    with pytest.raises(PatchNetError, match="normalises them itself"):
        trainer(max_epochs=1).fit(classifier(), data)
