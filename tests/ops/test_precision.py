import pytest
import torch

from patchnet.ops import precision
from tests.oracles import error


class Tf32(torch.overrides.TorchFunctionMode):
    """Rounds each product's factors as a tensor core does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "matmul" in func.__name__:
            args = [(factor.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) for factor in args]
        return func(*args, **(kwargs or {}))


def test_split_products_undo_tf32():
    left, right = torch.randn(40, 300), torch.randn(300, 50)
    with Tf32():
        rounded, split = left @ right, precision.split_product(left, right)
    exact = left.double() @ right.double()
    assert error(rounded, exact) > 1e-4 > 20 * error(split, exact)


@pytest.mark.parametrize("shapes", [((300, 200), (200, 90)), ((2, 300, 200), (200, 90)), ((2, 300, 200), (2, 200, 90))])
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
def test_large_products_in_every_layout(shapes, transposed):
    factors = [torch.randn(shape) for shape in shapes]
    factors = [(x.mT.contiguous().mT if flip else x).requires_grad_() for x, flip in zip(factors, transposed)]
    found, expected = precision.product(*factors), factors[0].double() @ factors[1].double()
    slope = torch.randn_like(found)
    gradients = zip(torch.autograd.grad(found, factors, slope), torch.autograd.grad(expected, factors, slope.double()))
    assert max(error(*pair) for pair in [(found, expected), *gradients]) < 1e-5
