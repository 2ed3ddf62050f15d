"""Runs each `sh` and `python` example of the README and the docs, with tiny networks."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from datamodules.scenes import draw_scene
from patchnet import SceneClassifier

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ON_ITS_SIDE = "new-photos/camera.jpg"


def exif():
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    return tags


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, command, tiny_backbones, run, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shutil.copytree(scenes, "photos", ignore=lambda _, names: [name for name in names if "004" < name < "999"])
    shutil.copytree("photos/park", "new-photos")
    Path("new-photos/000.png").unlink()
    draw_scene("park", 99).image.resize((300, 200)).transpose(Image.Transpose.ROTATE_90).save(ON_ITS_SIDE, exif=exif())
    if page.name != "README.md":
        shutil.copytree(run.folder, "run")
    names = {}
    for language, text in examples(page):
        if language == "python":
            exec(text, names)
            continue
        if language == "yaml":
            Path("own.yaml").write_text(text)
            text = "patchnet fit --config own.yaml --data.root photos"
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line.split(" > ")[0], comments=True)
            if words[0] == "patchnet" or words[:2] == ["python", "train.py"]:
                code, _, err = command(*words[1 + (words[0] == "python") :])
                assert code == 0, (line, err)
    if page.name == "deploying.md":
        (expected,) = SceneClassifier.load_from_checkpoint("second").predict(ON_ITS_SIDE, top_k=3)
        found = dict(zip(names["classes"], names["probabilities"](ON_ITS_SIDE)))
        assert found == pytest.approx(dict(expected.top), rel=1e-2, abs=1e-6)
        images = np.random.default_rng(0).random((3, 3, names["side"], names["side"]), np.float32)
        (together,), (alone,) = (names["session"].run(None, {"images": batch}) for batch in (images, images[2:]))
        assert together[2:] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
