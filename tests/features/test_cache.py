import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from datamodules import DensePatchDataModule, dataset
from patchnet.backbones.timm_style import TimmBackbone
from patchnet.features import codes
from patchnet.features.stream import Halves
from tests.tiny import OwnData, changed, classifier, quick_fit, trainer, weights

ONE_PASS = {"main": {"patch_resolution": None}}


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Gives a run, and how many images went through the network's first layer before its report."""
    passed, real, runs = [], TimmBackbone.run, iter(range(99))

    def watched(self, x, layers, start=0):
        passed.append(0 if start else len(x))
        return real(self, x, layers, start)

    monkeypatch.setattr(TimmBackbone, "run", watched)
    monkeypatch.setattr("patchnet.report.pictures.Photographs.galleries", lambda *_: [])

    def call(data=None, change=lambda model: None, max_gb=1.0, epochs=0, precision=32, **settings):
        model = classifier(**{"cache": {"dir": tmp_path / "cache", "max_gb": max_gb}, "networks": ONE_PASS, **settings})
        change(model)
        passed.clear()
        out = tmp_path / f"run-{next(runs)}"
        return quick_fit(model, data or OwnData(), out, epochs, trainer={"precision": precision}), sum(passed)

    return call


def test_only_what_changed_is_computed_again(fit):
    assert [fit()[1], fit()[1], fit(branches={"vsad": {"codewords": 2}})[1]] == [45, 0, 0]
    data = OwnData()
    data.test.tensors[0][3, 0, 0, 0] = 0.99
    assert fit(data)[1] == 1
    assert fit(networks={"main": {"patch_resolution": None, "resolution": 32}})[1] == 45
    assert fit(change=lambda model: next(model.parameters()).data.mul_(1.001))[1] == 45
    assert fit(change=lambda model: model.backbones[0].model.bn1.running_mean.add_(1))[1] == 45


@pytest.mark.parametrize("epochs", [0, 2])
def test_the_cache_changes_no_result_and_without_it_an_image_travels_once(fit, tmp_path, epochs):
    without, passed = fit(max_gb=0, epochs=epochs)
    assert not (tmp_path / "cache").exists() and (epochs or passed == 45)
    for run, _ in (fit(epochs=epochs), fit(epochs=epochs), fit(max_gb=1e-5, epochs=epochs)):
        torch.testing.assert_close(weights(run.model), weights(without.model), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("precision", [32, "bf16-mixed"])
def test_wrong_bytes_are_not_trusted(fit, tmp_path, precision):
    before, _ = fit(precision=precision)
    first, second, third = sorted(next(tmp_path.glob("cache/features/*")).iterdir())[:3]
    first.write_bytes(first.read_bytes()[:-40] + bytes(range(40)))
    second.write_bytes(third.read_bytes())
    third.write_bytes(b"half")
    after, passed = fit(precision=precision)
    assert passed == 3 and after.metrics["loss"] == pytest.approx(before.metrics["loss"], rel=1e-3)


def test_the_cache_may_be_deleted_at_any_time_or_be_out_of_reach(fit, tmp_path, monkeypatch, caplog):
    expected, _ = fit(epochs=1)

    def deleting(model):
        model.model.encoder.branches["vsad"].register_forward_hook(lambda *_: shutil.rmtree(tmp_path / "cache", True))

    assert fit(change=deleting, epochs=1)[0].metrics["loss"] == pytest.approx(expected.metrics["loss"], rel=1e-3)
    (tmp_path / "file").touch()
    assert not changed(weights(expected.model), fit(cache={"dir": tmp_path / "file/cache"}, epochs=1)[0].model)
    assert "without writing the cache" in caplog.text


def test_old_features_make_room_and_other_files_stay(fit, tmp_path):
    def held():
        return sum(path.stat().st_size for path in tmp_path.glob("cache/features/*/*"))

    def other(model):
        next(model.parameters()).data.mul_(1.1)

    fit()
    limit = 1.5 * held()
    (tmp_path / "cache/features/notes.txt").write_text("mine")
    assert [fit(change=other, max_gb=limit / 1e9)[1] for _ in range(2)] == [45, 0]
    assert held() <= limit and (tmp_path / "cache/features/notes.txt").exists()


def test_a_set_larger_than_the_cache_keeps_the_part_that_fits(fit, tmp_path):
    fit(cache={"dir": tmp_path / "whole"})
    half = sum(path.stat().st_size for path in tmp_path.glob("whole/features/*/*")) / 2e9
    assert fit(max_gb=half)[1] == 45 and 20 < fit(max_gb=half)[1] < 35


@pytest.mark.parametrize("stock", [False, True])
def test_training_decodes_no_cached_image_and_validates_once_an_epoch(scenes, tmp_path, monkeypatch, stock):
    decoded, scored, real = [], [], dataset.read_image
    monkeypatch.setattr(dataset, "read_image", lambda path, size: decoded.append(path) or real(path, size))
    monkeypatch.setattr("patchnet.report.pictures.Photographs.mistakes", lambda *_: [])
    monkeypatch.setattr("patchnet.report.pictures.Photographs.galleries", lambda *_: [])
    model, data = classifier(cache={"dir": tmp_path / "cache"}), DensePatchDataModule(scenes, test_fraction=0)
    step = model.validation_step
    model.validation_step = lambda batch: scored.append(len(batch.labels)) or step(batch, 0)
    trainer(max_epochs=3).fit(model, data) if stock else quick_fit(model, data, tmp_path / "run", 3)
    assert len(decoded) == 33 and scored == [3] * 4


def test_codes_beyond_memory_are_mapped_with_the_same_result(fit, monkeypatch):
    expected, _ = fit()
    monkeypatch.setattr(codes, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(codes, "DEVICE_SHARE", 0)
    assert not changed(weights(expected.model), fit()[0].model)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(ValueError, match="No space left"):
        fit()


def test_half_precision_holds_features_of_any_size():
    batch = torch.randn(3, 4, 5) * torch.tensor([1e-9, 1, 1e7])[:, None, None]
    assert ((Halves.of(batch).floats() - batch).abs() <= 1e-3 * batch.abs()).all()


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts the open files")
def test_batches_from_workers_hold_no_file_open(tmp_path):
    class Many(OwnData):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.utils.data.ConcatDataset([self.train] * 6), 1, num_workers=1)

    model, counts = classifier(networks=ONE_PASS), []
    model.model.encoder.branches["vsad"].register_forward_hook(
        lambda *_: counts.append(len([*Path("/proc/self/fd").iterdir()]))
    )
    quick_fit(model, Many(), tmp_path)
    assert len(counts) > 144 and max(counts) - min(counts) < 40
