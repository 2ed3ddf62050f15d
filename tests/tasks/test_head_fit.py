import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC
from torch.nn.functional import normalize, one_hot

from patchnet.fitting.calibration import fit_temperature
from patchnet.fitting.ridge import solve_dual
from patchnet.nn.head import LinearHead
from patchnet.settings import Head
from patchnet.tasks import head_fit
from patchnet.tasks.bank import Bank
from patchnet.tasks.codes import Codes
from patchnet.tasks.features import Split
from patchnet.tasks.metrics import Scored, paired_difference, wilson_interval
from tests.oracles import error

LABELS = torch.arange(150) % 4


def signal(width):
    return normalize(torch.randn(150, width) + 2 * torch.eye(4, width)[LABELS] + 0.5)


def fitted(tmp_path, settings, **branches):
    split = Split(None, "train")
    split.index(LABELS)
    widths = {name: code.shape[1] for name, code in branches.items()}
    head, codes = LinearHead(widths, 4), Codes(split, widths, tmp_path, torch.device("cpu")).extend([branches])
    return head, head_fit.fit_head(head, settings, codes), codes


def test_leave_one_out_is_exact():
    x, targets = signal(20).double()[:30], one_hot(LABELS[:30]).double()
    found = solve_dual(x @ x.T, targets).left_out(targets)[0]
    assert found.tolist() == pytest.approx(Ridge(1).fit(x[1:], targets[1:]).predict(x[:1])[0])


@pytest.mark.parametrize("exact_rows", [5000, 10])
def test_ridge_agrees_with_scikit_learn_under_both_solvers(tmp_path, monkeypatch, exact_rows):
    monkeypatch.setattr(head_fit, "EXACT_ROWS", exact_rows)
    x = signal(500)
    head, _, _ = fitted(tmp_path, Head(), only=x)
    expected = Ridge(1 / float(head.gains)).fit(x.double(), one_hot(LABELS)).predict(x.double())
    assert error(head.outputs({"only": x}), torch.from_numpy(expected)) < 0.01


@pytest.mark.parametrize("width", [20, 500])
def test_svm_agrees_with_scikit_learn(tmp_path, width):
    x, fresh = signal(width), signal(width)
    head, _, _ = fitted(tmp_path, Head("svm", cost=2.0), only=x)
    expected = LinearSVC(C=2.0, tol=1e-8, max_iter=100_000).fit(x.double(), LABELS).decision_function(fresh.double())
    assert error(head.outputs({"only": fresh}), torch.from_numpy(expected)) < 0.01


def test_a_branch_of_noise_gets_little_weight(tmp_path):
    head, _, _ = fitted(tmp_path, Head(), useful=signal(10), noise=normalize(torch.randn(150, 40)))
    assert head.gains[0] > 4 * head.gains[1]


def test_the_second_pca_limits_the_heads_rank(tmp_path):
    head, _, _ = fitted(tmp_path, Head(rank=2), only=signal(60))
    assert torch.linalg.matrix_rank(head.weight, rtol=1e-4) == 2


def test_the_bank_scores_each_image_as_if_left_out(tmp_path):
    x = signal(300)
    head, unseen, codes = fitted(tmp_path, Head(), only=x)
    assert error(Bank(head, codes).scores({"only": x}, LABELS), unseen.scores) < 1e-3


def test_intervals():
    assert wilson_interval(0.9, 100) == pytest.approx([0.8256, 0.9448], abs=1e-4)
    paired = paired_difference(torch.arange(100) < 90, torch.arange(100) < 80)
    assert paired["difference"] == 0.1 and 0.03 < paired["difference_interval"][0] < 0.05


def test_the_link_calibrates_many_classes_better_than_a_temperature_alone():
    truth = (torch.randn(6000, 100) * torch.linspace(1, 8, 6000)[:, None]).softmax(1)
    labels, outputs = torch.multinomial(truth, 1)[:, 0], 0.4 * truth + 0.01 * torch.randn_like(truth)
    ours = head_fit._calibrate(LinearHead({"only": 1}, 100), outputs, labels).figures()
    bare = Scored(outputs / fit_temperature(outputs, labels), labels).figures()
    assert ours["calibration_error"] < 0.75 * bare["calibration_error"] and ours["loss"] < bare["loss"]
