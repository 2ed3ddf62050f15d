import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import fisher_vector as skimage_fisher_vector
from sklearn.mixture import GaussianMixture

from patchnet import PatchNetError, functional
from tests import oracles
from tests.oracles import error, problem

ENCODINGS = {
    "vsad": (functional.vsad, oracles.vsad),
    "presence": (
        lambda x, p, w, m, s, **kw: functional.presence(x, p, m[0], **kw),
        lambda x, p, w, m, s: oracles.presence(x, p, m[0]),
    ),
    "fisher": (
        lambda x, p, *book, **kw: functional.fisher_vector(x, *book, **kw),
        lambda x, p, *book: oracles.fisher_vector(x, *book),
    ),
    "vlad": (lambda x, p, w, m, s, **kw: functional.vlad(x, m, **kw), lambda x, p, w, m, s: oracles.vlad(x, m)),
    "soft-vlad": (
        lambda x, p, w, m, s, **kw: functional.soft_vlad(x, m, m, 0.5, **kw),
        lambda x, p, w, m, s: oracles.vlad(x, m, 0.5),
    ),
    "average": (lambda x, *_, **kw: functional.average(x, **kw), lambda x, *_: x.mean(1)[:, None, None]),
}


@contextlib.contextmanager
def reduced_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


CONTEXTS = [contextlib.nullcontext, lambda: torch.autocast("cpu", torch.bfloat16), reduced_products]


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("offset", [0.0, 40.0])
@pytest.mark.parametrize("context", CONTEXTS)
def test_float32_agrees_with_the_formula_in_float64(name, offset, context):
    ours, oracle = ENCODINGS[name]
    inputs = problem(2, 1100, 64, 48, offset)
    with context():
        found = ours(*inputs)
    assert found.dtype == torch.float32
    assert error(found, oracle(*(x.double() for x in inputs))) < 1e-4


@given(st.sampled_from(list(ENCODINGS)), st.integers(1, 3), st.integers(2, 40), st.integers(1, 9), st.integers(1, 9))
def test_a_masked_bag_is_the_shorter_bag(name, bags, patches, codewords, width):
    torch.manual_seed(0)
    x, p, *book = problem(bags, patches, codewords, width)
    kept = patches // 2
    expected = ENCODINGS[name][0](x[:, :kept], p[:, :kept], *book)
    x[:, kept:], p[:, kept:] = torch.nan, torch.nan
    found = ENCODINGS[name][0](x, p, *book, mask=(torch.arange(patches) < kept).expand(bags, -1))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vsad", "presence", "fisher"])
def test_gradcheck(name):
    inputs = [x.double().requires_grad_() for x in problem(2, 5, 3, 2)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *x: functional.normalise(ENCODINGS[name][0](*x)), inputs)


def test_second_derivatives_in_float32_match_the_plain_root_and_stay_finite_at_zeros():
    x, *rest = problem(2, 30, 4, 5)
    slope, found = torch.randn(2, 40), []
    plain = lambda codes: torch.nn.functional.normalize((codes.sign() * codes.abs().sqrt()).flatten(1))  # noqa: E731
    for normalise, encode, dtype in [
        (functional.normalise, functional.vsad, x.dtype),
        (plain, oracles.vsad, torch.double),
    ]:
        leaf = x.to(dtype).requires_grad_()
        code = normalise(encode(leaf, *(part.to(dtype) for part in rest)))
        (gradient,) = torch.autograd.grad((code * slope).sum(), leaf, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), leaf)
    assert error(*found) < 1e-3
    codes = torch.tensor([0.0, 1e-12, -2.0, 3.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(functional.normalise(codes.view(1, 2, 1, 2)).sum(), codes, create_graph=True)
    assert gradient[0] == 0 and torch.autograd.grad(gradient.sum(), codes)[0].isfinite().all()


@pytest.mark.parametrize("name", ["vsad", "fisher", "soft-vlad"])
def test_gradients_of_large_bags(name):
    inputs, gradients = problem(2, 3000, 96, 40), []
    slope = torch.randn_like(ENCODINGS[name][0](*inputs))
    for function, dtype in zip(ENCODINGS[name], (torch.float32, torch.float64)):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        gradients.append(torch.autograd.grad(function(*leaves), leaves, slope.to(dtype), allow_unused=True))
    assert max(error(ours, exact) for ours, exact in zip(*gradients) if exact is not None) < 1e-4


def test_fisher_vector_matches_scikit_image():
    x = torch.randn(400, 6).double()
    mixture = GaussianMixture(4, covariance_type="diag", random_state=0).fit(x.numpy())
    book = [torch.from_numpy(a) for a in (mixture.weights_, mixture.means_, np.sqrt(mixture.covariances_))]
    means, variances = torch.from_numpy(skimage_fisher_vector(x[:90].numpy(), mixture)[4:]).view(2, 4, 6)
    assert error(functional.fisher_vector(x[None, :90], *book)[0], torch.stack([means, -variances], 1)) < 1e-6


@pytest.mark.parametrize("name", ["dirichlet_scores", "dirichlet_fisher_vector"])
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("concentration", [0.1, 1.0, 30.0])
def test_dirichlet_agrees_with_autograd_and_an_eigendecomposition(name, context, concentration):
    logs, priors = (2 * torch.randn(2, 60, 40)).log_softmax(2), torch.randn(4).softmax(0)
    alphas = concentration * (0.9 + 0.2 * torch.rand(4, 40))
    with context():
        found = getattr(functional, name)(logs, priors, alphas)
    assert error(found, getattr(oracles, name)(logs.double(), priors.double(), alphas.double())) < 1e-4


def test_normalise_is_the_signed_root_then_l2():
    codes = torch.randn(3, 4, 2, 5)
    expected = torch.nn.functional.normalize((codes.sign() * codes.abs().sqrt()).flatten(1))
    torch.testing.assert_close(functional.normalise(codes), expected)
    lengths = functional.normalise(codes, per_codeword=True).view(3, 4, -1).norm(dim=2)
    torch.testing.assert_close(lengths, torch.full((3, 4), 0.5))


def test_no_tensor_of_patches_by_codewords_by_width():
    sizes = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    inputs = [x.requires_grad_() for x in problem(1, 200, 30, 20)]
    with Watch():
        sum(ours(*inputs).sum() for ours, _ in ENCODINGS.values()).backward()
    assert max(sizes) <= 200 * 41


def test_wrong_shapes_are_named():
    x, p, *book = problem()
    with pytest.raises(PatchNetError, match=r"\(B, N, D\)"):
        functional.vsad(x[0], p[0], *book)
    with pytest.raises(PatchNetError, match="mask"):
        functional.fisher_vector(x, *book, mask=torch.ones(3))


@pytest.mark.parametrize("name", ["vsad", "fisher", "vlad", "soft-vlad"])
def test_a_backward_pass_under_autocast_stays_float32(name):
    x, *rest = problem()
    gradients = []
    for half in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            gradients += torch.autograd.grad(ENCODINGS[name][0](x.requires_grad_(), *rest).square().sum(), x)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("name", ["fisher", "vlad"])
def test_nearly_hard_assignments_are_summed_by_rows_with_the_same_result(name, monkeypatch):
    x, p, priors, means, stds = problem(3, 40, 30, 120)
    x, calls, real = x + 3 * means[torch.randint(29, (3, 40))], [], torch.nn.functional.embedding_bag
    monkeypatch.setattr(torch.nn.functional, "embedding_bag", lambda *a, **kw: calls.append(1) or real(*a, **kw))
    inputs, mask = (p, priors, 3 * means, stds), torch.arange(40).expand(3, -1) < 35
    expected = ENCODINGS[name][1](x[:, :35].double(), *(part.double() for part in inputs))
    x[:, 35:] = torch.nan
    assert error(ENCODINGS[name][0](x, *inputs, mask=mask), expected) < 1e-5
    assert calls
