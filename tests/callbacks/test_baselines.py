import pytest
import torch

from patchnet import PatchClassifier, PatchNetError, fit
from patchnet.callbacks import Baselines
from patchnet.tasks.closed_form import ClosedForm
from tests.tiny import ONE_DEVICE, PATCHES, OwnData, changed, classifier, trainer, weights

SEMANTIC = "nu1-fv nu2-fv nu3-fv nu4-fv pi-fv dirichlet-fv fc7-fv conv5-fv fc7-vlad global-fc7 global-pi".split()  # noqa: SIM905
SMALL = [f"{name}/codewords=3/width=5" for name in (*SEMANTIC, "log-fc7-fv", "semantic-fv", "vsad", "fv", "vlad")]


def test_the_papers_table_has_its_rows():
    assert Baselines("semantic-fv-table").names == SEMANTIC


def test_every_row_is_scored_after_a_fit_and_a_test():
    model, baselines = classifier(), Baselines([*SMALL, "finetune"], finetune_epochs=1)
    trainer(max_epochs=1, callbacks=[baselines]).fit(model, OwnData())
    assert list(baselines.results) == [*SMALL, "finetune"]
    assert baselines.results["semantic-fv/codewords=3/width=5"]["code_width"] == 2 * 3 * 5
    assert baselines.results[SMALL[9]]["accuracy"] > 0.8
    assert sum(row["accuracy"] for row in baselines.results.values()) > 0.5 * len(SMALL)
    later = Baselines(SMALL[6])
    trainer(callbacks=[later]).test(model, OwnData(), verbose=False)
    assert later.results[SMALL[6]]["difference"] == baselines.results[SMALL[6]]["difference"]


@pytest.mark.parametrize("make", [classifier, lambda: PatchClassifier("test_resnet", False, patches=PATCHES)])
def test_watching_changes_neither_weights_nor_modes_nor_the_random_state(make):
    outcomes, watcher = [], Baselines(["vsad/codewords=3/width=5"], every_n_epochs=1, at_end=False)
    for callbacks in ([], [watcher]):
        torch.manual_seed(0)
        trainer(max_epochs=2, callbacks=callbacks).fit(model := make(), OwnData())
        outcomes.append((model, [part.training for part in model.modules()], torch.rand(1)))
    assert not changed(weights(outcomes[0][0]), outcomes[1][0]) and outcomes[0][1:] == outcomes[1][1:]
    assert watcher.results["vsad/codewords=3/width=5"]["images"] == 9


def test_shuffled_test_labels_change_nothing_that_is_fitted(tmp_path, monkeypatch):
    heads, real = [], ClosedForm.head
    monkeypatch.setattr(ClosedForm, "head", lambda *given: heads.append((found := real(*given)).head) or found)
    runs = []
    for shift in (0, 1):
        data, stages = (
            OwnData(),
            {"weak": {"epochs": 1, "patches": PATCHES}, "trainer": {**ONE_DEVICE, "max_epochs": 1}},
        )
        data.test.tensors[1].copy_(data.test.tensors[1].roll(shift))
        runs.append(fit(classifier(), data, tmp_path / str(shift), baselines=SMALL[:2], wandb=False, **stages))
    assert runs[0].metrics["accuracy"] != runs[1].metrics["accuracy"] and len(heads) == 8
    assert not any(changed(weights(a), b) for a, b in [(runs[0].model, runs[1].model), *zip(heads, heads[4:])])


def test_a_baseline_can_be_the_model(tmp_path):
    name = "nu2-fv/codewords=3/width=5"
    metrics = fit(
        classifier(branches=name, head={"kind": "svm"}),
        OwnData(),
        tmp_path,
        baselines=[name],
        trainer=ONE_DEVICE,
        wandb=False,
    ).metrics
    assert metrics["baselines"][name]["loss"] == pytest.approx(metrics["loss"], rel=1e-4)


def test_a_wrong_name_fails_before_any_work(tmp_path):
    with pytest.raises(PatchNetError, match="no baseline 'nu9-fv'"):
        fit(classifier(), OwnData(), tmp_path / "run", baselines=["nu9-fv"])
    assert not (tmp_path / "run").exists()
