import shutil
from html.parser import HTMLParser

from datamodules import DensePatchDataModule
from patchnet import fit
from patchnet.report.explanation_page import write_explanations
from tests.tiny import ONE_DEVICE, PATCHES, classifier

HOSTILE = ['<script>alert("x")', '"><img src=x onerror=y>', "$\\bad{ {{ 7 }} 日本"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_pages_are_whole_and_names_stay_text(scenes, tmp_path):
    for folder, name in zip(scenes.iterdir(), HOSTILE):
        shutil.copytree(folder, tmp_path / "photos" / name)
    data = DensePatchDataModule(tmp_path / "photos")
    run = fit(
        classifier(), data, tmp_path / "run", weak={"epochs": 2, "patches": PATCHES}, trainer=ONE_DEVICE, wandb=False
    )
    write_explanations(
        run.model.explain([tmp_path / "photos" / name / "000.png" for name in HOSTILE]), tmp_path / "why"
    )
    report, explanations = Page(run.folder / "report.html"), Page(tmp_path / "why/index.html")
    for page in (report, explanations):
        assert page.tags.count("script") == (2 if page is report else 0)  # the cells' samples, and what shows them
        assert all(name in page.text for name in HOSTILE)
        assert page.sources and all(source.startswith("data:image/webp") for source in page.sources)
    for part in (
        "probe",
        "Confusion",
        "Accuracy by class",
        "Calibration",
        "Training",
        "confident mistakes",
        "codewords",
    ):
        assert part in report.text
