import shutil
from types import SimpleNamespace

import pytest
import torch

from patchnet import PatchNetError
from patchnet.nn.encoder import Encoder
from patchnet.tasks.features import Runtime, Split
from tests.tiny import OwnData, classifier


@pytest.fixture
def extract(tmp_path, monkeypatch):
    """Caches the test split, and gives how many images went through the network."""
    passed, real = [], Encoder.extract
    monkeypatch.setattr(Encoder, "extract", lambda self, x, entries: passed.append(len(x)) or real(self, x, entries))

    def call(data=None, change=lambda model: None, max_gb=1.0, **settings):
        model = classifier(cache={"dir": str(tmp_path), "max_gb": max_gb}, **settings)
        change(model)
        features = model.coder(Runtime(), for_training=False).features
        passed.clear()
        features.extract(Split((data or OwnData()).test_dataloader(), "test"))
        return sum(passed)

    return call


def test_only_what_changed_is_computed_again(extract):
    assert [extract(), extract(), extract(branches={"vsad": {"codewords": 2}})] == [12, 0, 0]
    data = OwnData()
    data.test.tensors[0][3, 0, 0, 0] = 0.99
    assert extract(data) == 1
    assert extract(networks={"main": {"patch_resolution": 64}}) == 12
    assert extract(change=lambda model: next(model.parameters()).data.mul_(1.001)) == 12
    assert (
        extract(change=lambda model: model.model.encoder.networks["main"].backbone.model.bn1.running_mean.add_(1)) == 12
    )


def test_a_short_file_is_not_trusted(extract, tmp_path):
    extract()
    next(tmp_path.glob("features/*/*")).write_bytes(b"half")
    assert extract() == 1


def test_old_features_make_room_and_other_files_stay(extract, tmp_path):
    def held():
        return sum(path.stat().st_size for path in tmp_path.glob("features/*/*"))

    extract()
    limit = 1.5 * held()
    (tmp_path / "features/notes.txt").write_text("mine")
    extract(change=lambda model: torch.nn.init.normal_(next(model.parameters())), max_gb=limit / 1e9)
    assert held() <= limit and (tmp_path / "features/notes.txt").exists()


def test_room_is_checked_before_any_work(extract, tmp_path, monkeypatch):
    with pytest.raises(PatchNetError, match="max_gb"):
        extract(max_gb=1e-6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(PatchNetError, match="more disk space"):
        extract()
    assert not list(tmp_path.glob("features/*/*"))
