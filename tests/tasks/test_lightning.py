"""Lightning's own ways, on both modules."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import patchnet
from datamodules import DensePatchDataModule, RandomPatchDataModule
from patchnet import PatchClassifier, SceneClassifier
from tests.tiny import MODEL, ONE_DEVICE, PATCHES, OwnData, changed, classifier, quick_fit, tinted, trainer, weights

ARGUMENTS = {
    SceneClassifier: MODEL,
    PatchClassifier: {"backbone": "test_resnet", "pretrained": False, "patches": PATCHES},
}
both = pytest.mark.parametrize("kind", ARGUMENTS)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append({group.get("name"): group["lr"] for group in trainer.optimizers[0].param_groups})


@both
def test_an_optimiser_and_a_scheduler_by_subclass(kind):
    class Own(kind):
        def configure_optimizers(self):
            optimiser = torch.optim.SGD(self.parameters(), lr=0.01)
            return [optimiser], [torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)]

    trainer(max_epochs=2, callbacks=[rates := Rates()]).fit(Own(**ARGUMENTS[kind]), OwnData())
    assert [step[None] for step in rates.seen] == [0.01] * 3 + [0.005] * 3


@both
def test_lr_find_sets_the_rate_and_leaves_the_weights(kind, tmp_path):
    model, fitter = (
        kind(**ARGUMENTS[kind]),
        trainer(max_epochs=7, default_root_dir=tmp_path, callbacks=[rates := Rates()]),
    )
    found = Tuner(fitter).lr_find(
        model, datamodule=OwnData(), min_lr=1e-6, max_lr=1e-2, num_training=20, early_stop_threshold=None
    )
    assert len(found.results["loss"]) == 20 and model.lr == pytest.approx(found.suggestion())
    fitter.fit(model, OwnData())
    assert model.lr in [pytest.approx(rate, rel=0.02) for rate in rates.seen[-20].values()] and fitter.global_step == 21


@both
def test_named_groups_follow_a_cosine(kind, tmp_path):
    monitor = LearningRateMonitor("step")
    trainer(max_epochs=2, callbacks=[monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1).fit(
        kind(**ARGUMENTS[kind]), OwnData()
    )
    rates = monitor.lrs["lr-Adam/codebook" if kind is SceneClassifier else "lr-AdamW/backbone"]
    assert [rate / rates[0] for rate in rates] == pytest.approx([1, 0.933, 0.75, 0.5, 0.25, 0.067], abs=1e-3)


def test_a_new_rate_counts_when_a_checkpoint_is_resumed(tmp_path):
    (first := trainer(max_epochs=1)).fit(classifier(), OwnData())
    first.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    later = trainer(max_epochs=2, callbacks=[rates := Rates()])
    later.fit(classifier(finetune={"codebook": 0.4}), OwnData(), ckpt_path=tmp_path / "a.ckpt", weights_only=True)
    assert [step["codebook"] for step in rates.seen] == pytest.approx([0.2, 0.1, 0.0268], abs=1e-3)


@pytest.mark.parametrize(("monitor", "mode"), [("val/loss", "min"), ("val/accuracy", "max")])
def test_early_stopping_and_checkpoints_in_every_stage(tmp_path, monitor, mode):
    best = ModelCheckpoint(tmp_path / "best", monitor=monitor, mode=mode)
    callbacks = [EarlyStopping(monitor, min_delta=99, patience=2, mode=mode), best]
    run = quick_fit(
        classifier(),
        OwnData(),
        tmp_path / "run",
        9,
        weak={"epochs": 9, "patches": PATCHES},
        trainer={"callbacks": callbacks},
    )
    assert [entry["epoch"] for entry in run.model.history] == [0, 1, 2, 3]
    kinds = sorted(torch.load(path, weights_only=True)["patchnet"]["kind"] for path in tmp_path.glob("best/*"))
    assert kinds == ["patch", "scene"] and SceneClassifier.load_from_checkpoint(best.best_model_path).classes == [
        "0",
        "1",
        "2",
    ]


class Hooked(OwnData):
    """Its batches are dicts of inverted images, which only its hooks put right."""

    def __init__(self):
        super().__init__()
        parts = (self.train, self.val, self.test)
        self.train, self.val, self.test = ([{"x": 1 - x, "y": y} for x, y in part] for part in parts)
        self.in_training = set()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["x"], batch["y"]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.in_training.add(self.trainer.training)
        return 1 - batch[0], batch[1]


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("stock", [False, True])
def test_batch_hooks_run_on_images_in_every_stage(tmp_path, stock):
    models, hooked = [classifier(finetune={"head": 0}) for _ in range(2)], Hooked()
    for model, data in zip(models, (OwnData(), hooked)):
        torch.manual_seed(0)
        trainer(max_epochs=1).fit(model, data) if stock else quick_fit(model, data, tmp_path / type(data).__name__, 1)
    assert hooked.in_training == {False, True}
    torch.testing.assert_close(*(model.cpu()(OwnData().test[:][0]) for model in models), atol=0.05, rtol=0.05)


def test_pretrain_cuts_the_datamodules_patches(scenes, tmp_path):
    model, shapes = PatchClassifier("test_resnet", False), set()
    model.backbone.model.conv1[0].register_forward_hook(
        lambda _, given, __: shapes.add((model.training, *given[0].shape))
    )
    data = RandomPatchDataModule(scenes, {**PATCHES, "count": 3}, batch_size=8)
    run = patchnet.pretrain(model, data, tmp_path, trainer={**ONE_DEVICE, "max_epochs": 1}, wandb=False)
    assert {shape[1:] for shape in shapes if shape[0]} == {(24, 3, 32, 32)} and {shape[-1] for shape in shapes} == {32}
    assert PatchClassifier.load_from_checkpoint(run.folder).patches.count == 3


def test_a_transform_runs_in_every_epoch_of_both_trainings_and_never_in_the_closed_form(scenes, tmp_path):
    calls = []
    data = DensePatchDataModule(scenes, transform=lambda image: calls.append(1) or image)
    quick_fit(classifier(), data, tmp_path, 2, weak={"epochs": 1, "patches": PATCHES})
    assert len(calls) == 3 * 24


def test_bare_loaders_with_samplers_and_streams(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(OwnData().train)

    models, whole = (
        [classifier(finetune={"head": 0}) for _ in range(2)],
        torch.utils.data.ConcatDataset([OwnData().train, tinted(9, 5)]),
    )
    for model, loader in zip(
        models, (DataLoader(Stream(), 8), DataLoader(whole, 8, sampler=SubsetRandomSampler(range(24))))
    ):
        trainer(max_epochs=1).fit(model, loader, OwnData().val_dataloader())
    assert [len(model.model.seen.digests) for model in models] == [33, 33]
    assert not {key for key in changed(weights(models[0]), models[1]) if ".head." in key}


def test_a_last_batch_of_one_patch_under_batchnorm():
    model = PatchClassifier("test_resnet", False, patches={**PATCHES, "count": 1})
    trainer(max_epochs=1).fit(model, DataLoader(tinted(9, 0), 8))
    assert len(model.history) == 1


def test_weak_supervision_counts_classes_the_same_unless_asked():
    labels = (torch.arange(64) % 8 == 0).long()
    blank, shares = DataLoader(TensorDataset(torch.full((64, 3, 64, 64), 0.5), labels), 16, shuffle=True), []
    for prior in ("balanced", "data"):
        own = torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 8, 8), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(4, 2)
        )
        model = PatchClassifier(own, False, schedule={"rate": 0.05, "smoothing": 0, "prior": prior}, patches=PATCHES)
        trainer(max_epochs=12).fit(model, blank)
        shares.append(float(model.eval()(blank.dataset[:1][0]).softmax(2)[0, 0, 1]))
    assert shares == pytest.approx([0.5, 0.125], abs=0.07)
