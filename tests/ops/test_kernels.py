"""On a GPU these run the compiled kernels; elsewhere, Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from patchnet import FisherVector, PresenceCode
from patchnet.ops import Scores, fused, mixture_moments, moments
from tests.oracles import error
from tests.tiny import classifier

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(1, 1, 1, 1), (2, 67, 35, 19), (1, 300, 3, 131)]


def given(x, q, mask, order, backend):
    return moments(x, q, torch.full_like(x[0, 0], 40), mask, order, backend)[:3]


def mixed(x, bias, linear, *rest):
    *quadratic, mask, order, backend = rest
    scores = Scores(bias, linear, *quadratic)
    return mixture_moments(x, scores, torch.full_like(x[0, 0], 40), mask, order, backend, likelihood=True)


def inputs(kind, shape, dtype=torch.float32):
    bags, patches, codewords, width = shape
    x = (torch.randn(bags, patches, width) + 40).to(dtype)
    if kind == "given":
        return [x, torch.rand(bags, patches, codewords).to(dtype)]
    terms = [torch.randn(codewords), torch.randn(codewords, width) / width**0.5, -torch.rand(codewords, width) / width]
    return [x, *terms[: 3 if kind == "gaussian" else 2]]


def compare(kind, shape, order, masked, dtype):
    operation, values, results = given if kind == "given" else mixed, inputs(kind, shape, dtype), []
    mask = (torch.rand(shape[:2]) < 0.7).index_fill(1, torch.tensor(0), True).to(DEVICE) if masked else None
    for backend in ("triton", "matmul"):
        leaves = [(x if backend == "triton" else x.double()).to(DEVICE).detach().requires_grad_() for x in values]
        outputs = [output for output in operation(*leaves, mask, order, backend) if output is not None]
        generator = torch.Generator().manual_seed(1)
        slopes = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, slopes)])
    for found, expected in zip(*results):
        assert error(found, expected) < (1e-4 if found.dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("kind", ["given", "gaussian", "linear"])
@pytest.mark.parametrize(
    ("shape", "order", "masked"), [(SHAPES[0], 2, False), (SHAPES[1], 2, True), (SHAPES[2], 1, False)]
)
def test_outputs_and_gradients_against_float64(kind, shape, order, masked):
    compare(kind, shape, order, masked, torch.float32)


@pytest.mark.parametrize("kind", ["given", "gaussian"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_inputs_are_summed_in_float32(kind, dtype):
    compare(kind, (2, 21, 5, 9), 2, True, dtype)


@pytest.mark.parametrize("kind", ["given", "gaussian"])
def test_opcheck(kind):
    leaves = [x.to(DEVICE).requires_grad_() for x in inputs(kind, (2, 9, 3, 5))]
    if kind == "gaussian":
        leaves[1:] = [torch.column_stack(leaves[1:]).detach().requires_grad_()]
    centre = torch.full((5,), 40.0, device=DEVICE)
    outcome = torch.library.opcheck(fused.given if kind == "given" else fused.mixture, (*leaves, centre, None, 2))
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("make", [FisherVector, PresenceCode])
def test_second_derivatives_are_the_same_on_both_back_ends(make):
    layer, x, found = make(5, 3).to(DEVICE), torch.randn(2, 9, 5, device=DEVICE, requires_grad=True), []
    for layer.backend in ("triton", "matmul"):
        codes = layer.encode(x, x.sin()) if make is PresenceCode else layer.encode(x)
        (slope,) = torch.autograd.grad(codes.square().sum(), x, create_graph=True)
        found.append([slope, *torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])])
    assert max(map(error, *found)) < 1e-3


@pytest.mark.parametrize("backend", ["triton", "matmul"])
def test_a_layer_compiles_as_one_graph(backend):
    layer, x = FisherVector(5, 3, backend=backend).to(DEVICE), torch.randn(2, 9, 5, device=DEVICE, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(run(x)[:, 0].sum(), [x, layer.codebook.means]) for run in (compiled, layer)]
    torch.testing.assert_close(*gradients)


def test_the_presence_code_is_the_same_on_both_back_ends():
    leaves, found = [torch.randn(2, 21, width, device=DEVICE, requires_grad=True) for width in (5, 7)], []
    for backend in ("triton", "matmul"):
        codes = (layer := PresenceCode(5, 4, backend=backend).to(DEVICE).fit(*leaves))(*leaves)
        found.append([codes, *torch.autograd.grad(codes[:, 3].sum(), [*leaves, *layer.parameters()])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("width", "target", "room"), [(128, 86, 101_376), (256, 90, 232_448)])
def test_kernels_compile_within_a_cards_shared_memory(width, target, room):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    words = [sys.executable, "-m", "tests.ops.compile_kernels", *map(str, (width, target, room))]
    used = subprocess.check_output(words, env=environment, text=True).split()
    assert len(used) > 8 and max(map(int, used)) <= room


def test_a_model_takes_the_kernels_by_its_setting(monkeypatch):
    calls, real, models = [], fused.moments, [classifier(backend=backend) for backend in ("triton", "matmul")]
    monkeypatch.setattr(fused, "moments", lambda *given: calls.append(1) or real(*given))
    images = torch.rand(2, 3, 64, 64, device=DEVICE)
    torch.testing.assert_close(*(model.to(DEVICE).model.encoder(images) for model in models), atol=1e-3, rtol=1e-3)
    assert len(calls) == 1
