"""Runs each `sh` and `python` example of the README and the docs, with tiny networks."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, command, tiny_backbones, run, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shutil.copytree(scenes, "photos", ignore=lambda _, names: [name for name in names if "004" < name < "999"])
    shutil.copytree("photos/park", "new-photos")
    if page.name != "README.md":
        shutil.copytree(run.folder, "run")
    for language, text in examples(page):
        if language == "python":
            exec(text, {})
            continue
        if language == "yaml":
            Path("own.yaml").write_text(text)
            text = "patchnet fit --config own.yaml --data.root photos"
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line.split(" > ")[0], comments=True)
            if words[0] == "patchnet":
                code, _, err = command(*words[1:])
                assert code == 0, (line, err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
