import csv
import shutil

import pytest

from datamodules import DensePatchDataModule
from patchnet.report import summary
from tests.tiny import PATCHES, classifier, quick_fit


def read(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("stages", [{}, {"weak": {"epochs": 1, "patches": PATCHES}, "epochs": 1}])
def test_every_image_has_a_prediction(scenes, tmp_path, stages):
    run = quick_fit(classifier(), DensePatchDataModule(scenes), tmp_path, **stages)
    rows = read(run.folder / "predictions.csv")
    assert list(rows[0]) == ["path", "split", "label", "predicted", "probability"]
    assert sorted(row["path"] for row in rows) == sorted(map(str, scenes.glob("*/*")))
    assert all(row["predicted"] in run.model.classes and 0 <= float(row["probability"]) <= 1 for row in rows)
    tested = [row["label"] == row["predicted"] for row in rows if row["split"] == "test"]
    assert sum(tested) / len(tested) == run.metrics["accuracy"]


def test_a_wrong_label_and_a_conflicting_twin_are_suspects(scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "photos")
    first, second, third = sorted(folder.name for folder in root.iterdir())
    (root / first / "003.png").rename(root / second / "moved.png")
    shutil.copy(root / third / "004.png", root / first / "copy.png")
    run = quick_fit("fast", DensePatchDataModule(root, test_fraction=0), tmp_path / "run")
    found = {row["path"].removeprefix(f"{root}/"): row for row in read(run.folder / "suspects.csv")}
    assert set(list(found)[:2]) == {f"{second}/moved.png", f"{first}/copy.png"}
    assert found[f"{second}/moved.png"]["suggested"] == first
    assert found[f"{first}/copy.png"]["twin"] == str(root / third / "004.png")
    assert "moved.png" in (run.folder / "report.html").read_text() and "Suspect labels" in summary.text(run.metrics)
