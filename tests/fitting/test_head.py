import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC
from torch.nn.functional import normalize, one_hot

from patchnet.fitting import solvers
from patchnet.fitting.calibration import fit_temperature, knee_of, link
from patchnet.fitting.design import Design
from patchnet.fitting.head import Examples, fit_head
from patchnet.fitting.ridge import solve_dual
from patchnet.fitting.sampling import assign_folds, class_weights
from patchnet.settings import Head
from patchnet.tasks.metrics import Scored, paired_difference, wilson_interval
from tests.oracles import error

LABELS = (torch.arange(150) % 7).clamp_max(3)
CPU = torch.device("cpu")


def signal(width, labels=LABELS, strength=2):
    return normalize(torch.randn(len(labels), width) + strength * torch.eye(8, width)[labels] + 0.5)


def fitted(*codes, labels=LABELS, **settings):
    every = torch.ones(len(labels), dtype=torch.bool)
    examples = Examples(labels, torch.arange(len(labels)), every, every, int(labels.max()) + 1)
    return fit_head(codes, examples, Head(**settings), CPU)


def scored(head, codes, labels):
    return Scored(link(codes @ head.weight + head.bias, head.knee) / head.temperature, labels)


def test_cross_validation_is_exact_and_differentiable():
    x, targets, weights = signal(20).double()[:30], one_hot(LABELS[:30]).double(), torch.rand(30) + 0.5
    folds = torch.arange(30) % 4
    found = solve_dual(x @ x.T, targets, weights, folds).held_out[folds == 1]
    expected = Ridge(1).fit(x[folds != 1], targets[folds != 1], weights[folds != 1]).predict(x[folds == 1])
    assert error(found, torch.from_numpy(expected)) < 1e-6
    gain = torch.tensor(2.0, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda g: solve_dual(g * (x @ x.T).float(), targets, weights, folds).held_out, gain, eps=1e-2, atol=1e-3
    )


@pytest.mark.parametrize("exact", [True, False])
def test_ridge_agrees_with_scikit_learn_under_both_solvers(monkeypatch, exact):
    for name in ("EXACT_ROWS", "EXACT_WIDE_ROWS") * (not exact):
        monkeypatch.setattr(solvers, name, 10)
    x, weights, folds = signal(500), class_weights(LABELS, True), torch.arange(150) % 4
    weights[:9], folds[:9] = 0, 10
    found = solvers.ridge(Design(x.split(300, 1), 150, CPU, weights), one_hot(LABELS).float(), weights, folds)
    expected = torch.from_numpy(Ridge(1).fit(x.double(), one_hot(LABELS), weights).predict(x.double()))
    assert error(x @ found.weight + found.bias, expected) < 0.01 and error(found.held_out[:9], expected[:9]) < 0.01
    assert error(found.held_out[9:], expected[9:]) > 0.2
    weight, bias = found.without(left_out := torch.arange(150) % 5 == 0)
    expected = Ridge(1).fit(x.double(), one_hot(LABELS), weights * ~left_out).predict(x.double())
    assert error(x @ weight + bias, torch.from_numpy(expected)) < 0.01


def test_a_clearly_wrong_label_is_not_memorised():
    codes, labels = signal(400, strength=8), LABELS.clone()
    labels[[0, 8]] = 2
    outputs = scored(fitted(codes, labels=labels), codes, LABELS).scores.softmax(1)
    assert outputs[0, 0] > 0.9 and outputs[8, 1] > 0.9


@pytest.mark.parametrize("width", [20, 500])
@pytest.mark.parametrize("balanced", [False, True])
def test_svm_agrees_with_scikit_learn(width, balanced):
    x, fresh, weights = signal(width), signal(width), class_weights(LABELS, balanced)
    design = Design([x], 150, CPU)
    design.set_gains([4.0])
    found = solvers.svm(design, one_hot(LABELS).float(), weights, torch.arange(150) % 4, cost=2.0)
    expected = (
        LinearSVC(C=2.0, tol=1e-8, max_iter=100_000).fit(x.double(), LABELS, weights).decision_function(fresh.double())
    )
    assert error(fresh @ found.weight + found.bias, torch.from_numpy(expected)) < 0.01


def test_a_branch_of_noise_gets_little_weight():
    head = fitted(signal(10), normalize(torch.randn(150, 40)))
    assert head.gains[0] > 3 * head.gains[1]


def test_the_second_pca_limits_the_heads_rank():
    assert torch.linalg.matrix_rank(fitted(signal(60), rank=2).weight, rtol=1e-4) == 2


@pytest.mark.parametrize("kind", ["ridge", "svm", "streamed"])
@pytest.mark.parametrize("counts", [[95, 5], [60] * 4 + [5] * 4])
def test_more_images_of_some_classes_do_not_lower_the_mean_over_classes(monkeypatch, kind, counts):
    for name in ("EXACT_ROWS", "EXACT_WIDE_ROWS") * (kind == "streamed"):
        monkeypatch.setattr(solvers, name, 10)
    classes, kind = torch.arange(len(counts)), "svm" if kind == "svm" else "ridge"
    labels, fresh = classes.repeat_interleave(torch.tensor(counts)), classes.repeat(200)
    x, unseen, few = (
        signal(400, labels, 4),
        signal(400, fresh, 4),
        torch.cat([(labels == c).nonzero()[:5, 0] for c in classes]),
    )
    even, uneven, shares = (
        scored(head, unseen, fresh).correct.float()
        for head in (
            fitted(x[few], labels=labels[few], kind=kind),
            *(fitted(x, labels=labels, kind=kind, prior=p) for p in ("balanced", "data")),
        )
    )
    assert uneven.mean() > even.mean() - 0.01 and uneven[fresh == classes[-1]].mean() > 0.5
    assert shares[fresh == classes[-1]].mean() < 0.5


@pytest.mark.parametrize("each", [2, 3, 4])
def test_two_plain_classes_validate_as_they_test_on_very_few_images(each):
    labels = torch.arange(2).repeat(each)
    head = fitted(signal(2000, labels, 15), labels=labels)
    fresh = scored(head, signal(2000, labels, 15), labels)
    assert Scored(head.scores, labels).correct.all() and fresh.correct.all()
    assert 0.7 < fresh.scores.softmax(1).amax(1).mean() < 0.95


def test_folds_keep_groups_whole_and_classes_even():
    labels, groups = torch.arange(3).repeat(20), torch.arange(60) // 6
    assert assign_folds(labels, groups).view(10, 6).unique(dim=1).flatten().sort().values.tolist() == list(range(10))
    assert (assign_folds(labels, torch.arange(60)) * 3 + labels).bincount().tolist() == [2] * 30


def test_intervals():
    assert wilson_interval(0.9, 100) == pytest.approx([0.8256, 0.9448], abs=1e-4)
    paired = paired_difference(torch.arange(100) < 90, torch.arange(100) < 80)
    assert paired["difference"] == 0.1 and 0.03 < paired["difference_interval"][0] < 0.05
    one = Scored(torch.eye(2)[[0, 0, 1]], torch.tensor([0, 0, 1])).by_class(["a", "b"])["b"]
    assert (one["images"], one["accuracy"]) == (1, 1) and one["interval"] == pytest.approx([0.2065, 1], abs=1e-4)


def test_the_link_calibrates_many_classes_better_than_a_temperature_alone():
    truth = (torch.randn(6000, 100) * torch.linspace(1, 8, 6000)[:, None]).softmax(1)
    labels, outputs = torch.multinomial(truth, 1)[:, 0], 0.4 * truth + 0.01 * torch.randn_like(truth)
    ours, bare = (
        Scored(x / fit_temperature(x, labels, torch.ones(6000)), labels).figures()
        for x in (link(outputs, knee_of(outputs)), outputs)
    )
    assert ours["calibration_error"] < 0.75 * bare["calibration_error"] and ours["loss"] < bare["loss"]


@pytest.mark.parametrize("each", [2, 10])
@pytest.mark.parametrize(("names", "least_gain"), [("good", 0.1), ("noise", -0.03), ("swapped", -0.03)])
def test_class_names_count_as_far_as_the_images_bear_them_out(each, names, least_gain):
    labels, gains = torch.arange(8 * each + 800) % 8, []
    train, every = slice(0, 8 * each), torch.ones(8 * each, dtype=torch.bool)
    for _ in range(4):
        meant = {"good": labels, "noise": torch.randint_like(labels, 8), "swapped": labels ^ 1}[names]
        codes, prior = signal(60, labels, 2.5), 2 * torch.randn(len(labels), 8) + 6 * one_hot(meant)
        for logits in (prior, 0 * prior):
            examples = Examples(labels[train], torch.arange(8 * each), every, every, 8, logits[train])
            head = fit_head([codes[train]], examples, Head(), CPU)
            outputs = codes @ head.weight + head.bias + head.prior_weight * logits
            gains.append((outputs.argmax(1) == labels)[8 * each :].float().mean())
    assert sum(gains[::2]) / 4 - sum(gains[1::2]) / 4 > least_gain
