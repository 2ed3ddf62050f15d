"""Every stage on a simulated accelerator: no operation mixes devices, and no batch waits for the device."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import DensePatchDataModule
from patchnet.features import codes
from patchnet.features.stream import FeatureStream
from patchnet.fitting import solvers
from tests import second_device
from tests.second_device import DEVICE, SecondDevice
from tests.tiny import PATCHES, classifier, quick_fit

BRANCHES = {
    name: {"encoding": name, "codewords": 2, "width": 3}
    for name in ("fisher", "vlad", "soft-vlad", "dirichlet", "presence")
}


def test_the_simulation_notices_mixing_and_waiting():
    with SecondDevice() as device:
        there = torch.ones(3).to(DEVICE, non_blocking=True)
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(3)
        assert (there * 2).device == DEVICE and not device.counts["waits"]
        assert float(there[there > 0].sum()) == 3
    assert device.counts == {"to the device": 1, "waits": 2}


@pytest.mark.parametrize(("on_device", "taught"), [(True, False), (True, True), (False, True)])
def test_every_stage(scenes, run, tmp_path, monkeypatch, on_device, taught):
    device, marks, real = SecondDevice(), {}, FeatureStream.batches
    if not on_device:
        monkeypatch.setattr(codes, "_room", lambda _: 0)
        monkeypatch.setattr(solvers, "EXACT_ROWS", 5)
        monkeypatch.setattr(solvers, "EXACT_WIDE_ROWS", 5)

    def batches(self, rows, title, **options):
        counts = marks[title, len(marks)] = []
        for batch in real(self, rows, title, **options):
            counts.append(Counter(device.counts))
            yield batch

    class Steps(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            marks.setdefault((type(module).__name__, trainer.current_epoch), []).append(Counter(device.counts))

    monkeypatch.setattr(FeatureStream, "batches", batches)
    settings = {"networks": {"main": {"depth": 1}}, "branches": BRANCHES, "finetune": {"patch_loss": 1.0}}
    model, data = classifier(**settings, cache={"dir": tmp_path / "cache"}), DensePatchDataModule(scenes, batch_size=3)
    options = {**second_device.options(), "callbacks": [Steps()], "log_every_n_steps": 99}
    stages = {"weak": {"epochs": 1, "patches": PATCHES}, "baselines": ["vlad/codewords=2"], "trainer": options}
    stages["weak"]["teacher"] = str(run.folder) if taught else None
    with device:
        run = quick_fit(model, data, tmp_path / "run", 1, **stages)
        pictures = [scenes / "park/000.png"]
        assert model.to(DEVICE).predict(pictures)[0].label == model.explain(pictures)[0].label
        assert model.embed(pictures, 8).shape == (1, 8)
    assert list(run.metrics["stages"]) == ["weak", "closed_form", "end_to_end"]
    assert {key[0] for key in marks} >= {"sample", "codes", "scores", "PatchClassifier", "SceneClassifier"}
    for key, counts in marks.items():
        for spent in (after - before for before, after in pairwise(counts[1:]) if key[0] != "report"):
            assert spent["waits"] == 0 and spent["to the device"] <= 8 and spent["to the host"] <= 12, (key, spent)
