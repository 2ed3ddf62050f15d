import csv
import io
import json
import shutil

import numpy as np
import pytest

from datamodules import DensePatchDataModule
from patchnet.inference.prediction import Prediction
from patchnet.inference.writers import write_csv


def test_predict_reproduces_the_reported_accuracy(command, run, scenes):
    code, out, _ = command("predict", run.folder, *DensePatchDataModule(scenes).images("test").paths)
    header, *rows = csv.reader(io.StringIO(out))
    assert code == 0 and header == ["path", "label", "probability"]
    assert np.mean([f"/{label}/" in path for path, label, _ in rows]) == pytest.approx(run.metrics["accuracy"])


def test_top_k_threshold_and_json_lines(command, run, scenes):
    _, out, _ = command("predict", run.folder / "model.ckpt", scenes, "--top-k", 9, "--threshold", 1)
    rows = list(csv.DictReader(io.StringIO(out)))
    assert len(rows) == 33 and {row["label"] for row in rows} == {"unsure"} and list(rows[0])[-1] == "probability_3"
    _, out, _ = command("predict", run.folder, "--format", "jsonl", scenes, "--top-k", 3)
    assert sum(entry["probability"] for entry in json.loads(out.splitlines()[0])["top"]) == pytest.approx(1)


@pytest.mark.parametrize("words", [["predict"], ["embed", "--out", "codes.npz"], ["explain", "--out", "why"]])
def test_a_damaged_file_is_named_and_the_rest_are_done(command, run, scenes, tmp_path, words):
    shutil.copytree(scenes / "park", tmp_path / "new")
    (tmp_path / "new/003.png").write_text("damaged")
    code, out, err = command(*words, run.folder, "new", "absent.jpg")
    assert code == 1 and "003.png" in err and "absent.jpg" in err
    if words[0] == "predict":
        done = [line.split(",")[0] for line in out.splitlines()[1:]]
    elif words[0] == "embed":
        done, codes, _ = np.load("codes.npz").values()
        np.testing.assert_allclose(codes, run.model.embed(list(map(str, done))), atol=1e-5)
    else:
        done = [json.loads(line)["path"] for line in (tmp_path / "why/explanations.jsonl").read_text().splitlines()]
        assert len(list(tmp_path.glob("why/*.png"))) == 10
    assert list(done) == [f"new/{number:03}.png" for number in range(11) if number != 3]


def test_nothing_readable_leaves_an_earlier_file(command, run, tmp_path):
    (tmp_path / "codes.npz").write_text("earlier")
    assert command("embed", run.folder, "absent.jpg", "--out", "codes.npz")[0] == 1
    assert (tmp_path / "codes.npz").read_text() == "earlier"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict nowhere a.jpg", "no model at"),
        ("predict {}", "PATH"),
        ("predict {} a.jpg --device abacus", "no device"),
        ("predict {} a.jpg --top-k 0", "top_k"),
        ("explain {} a.jpg --out why --label moon", "no class 'moon'"),
        ("export {} --out model.ckpt", ".onnx"),
        ("test {}", "--data.root"),
    ],
)
def test_a_mistake_gets_one_line(command, run, words, message):
    code, out, err = command(*words.format(run.folder).split())
    assert code == 2 and not out and err.count("\n") == 1 and message in err


def test_names_stay_text_in_a_spreadsheet():
    out = io.StringIO()
    write_csv([Prediction("=1+1.jpg", "@SUM(A1)", 0.5, []), Prediction('a;=b,".jpg', "-x", 0.5, [])], out, 1)
    assert out.getvalue().splitlines()[1:] == ["./=1+1.jpg,'@SUM(A1),0.500000", '"a;=b,"".jpg","\'-x","0.500000"']


def test_explanations_among_the_photographs_are_no_class_and_no_photographs(command, run, scenes, tmp_path):
    shutil.copytree(scenes, tmp_path / "photos")
    shutil.copytree(run.folder, tmp_path / "photos/tries/first")
    for out in ("photos/why", "photos/park"):
        assert command("explain", run.folder, scenes / "park/000.png", "--out", out)[0] == 0
    data = DensePatchDataModule("photos", test_fraction=0, val_fraction=0)
    assert len(data.train_dataloader().dataset) == 33 and data.classes == ["garden", "harbour", "park"]


def test_a_tilde_is_the_home_folder(command, run, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, out in (("explain", "why"), ("embed", "codes.npz")):
        assert command(name, run.folder, scenes / "park/000.png", f"--out=~/{out}")[0] == 0
        assert (tmp_path / "home" / out).exists() and not (tmp_path / "~").exists()


@pytest.mark.parametrize("words", ["embed model.npz a.jpg --out model.npz", "export model.onnx --out ./model.onnx"])
def test_the_model_is_never_the_output(command, run, tmp_path, words):
    kept = shutil.copy(run.folder / "model.ckpt", tmp_path / words.split()[1])
    code, _, err = command(*words.split())
    assert code == 2 and "never overwritten" in err and kept.read_bytes() == (run.folder / "model.ckpt").read_bytes()
