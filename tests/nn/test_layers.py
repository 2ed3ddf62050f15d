import subprocess
import sys

import pytest
import timm
import torch
from lightning.pytorch import LightningModule

from patchnet import VLAD, VSAD, AveragePooling, DirichletFisherVector, FisherVector, PresenceCode, Projection
from tests.tiny import OwnData, trainer

LAYERS = {
    "vsad": lambda **kw: VSAD(6, 4, **kw),
    "presence": lambda **kw: PresenceCode(6, 4, **kw),
    "fisher": lambda **kw: FisherVector(6, 4, **kw),
    "fisher-first": lambda **kw: FisherVector(6, 4, order=1, **kw),
    "vlad": lambda **kw: VLAD(6, 4, **kw),
    "soft-vlad": lambda **kw: VLAD(6, 4, soft=True, **kw),
    "dirichlet": lambda **kw: DirichletFisherVector(6, 4, **kw),
    "average": lambda **kw: AveragePooling(6, **kw),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def bags(name):
    descriptors = torch.randn(3, 40, 6).log_softmax(2)
    return [descriptors, torch.randn(3, 40, 9).softmax(2)] if name in ("vsad", "presence") else [descriptors]


@every_layer
def test_a_fitted_layer_gives_unit_codes_and_travels_in_its_state_dict(name):
    inputs = bags(name)
    layer, twin = LAYERS[name]().fit(*inputs), LAYERS[name]()
    twin.load_state_dict(layer.state_dict())
    codes = layer(*inputs)
    assert codes.shape == (3, layer.code_width)
    torch.testing.assert_close(codes.norm(dim=1), torch.ones(3))
    assert torch.equal(twin(*inputs), codes)


@every_layer
@pytest.mark.parametrize("per_codeword", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients_stay_finite_at_zeros_unused_codewords_and_empty_bags(name, per_codeword, dtype):
    inputs = bags(name)
    layer = LAYERS[name](per_codeword=per_codeword).fit(*inputs)
    inputs[0][1] = 0
    inputs[-1][..., :5] *= name != "vsad"
    mask = torch.ones(3, 40, dtype=torch.bool).index_fill(0, torch.tensor(2), False)
    leaves = [x.to(dtype).requires_grad_() for x in inputs]
    codes = layer(*leaves, mask=mask)
    (codes * torch.randn_like(codes)).sum().backward()
    assert not codes[2].any()
    assert all(x.grad.isfinite().all() for x in [*leaves, *layer.parameters()])
    # A prior only scales its codeword, which normalising each codeword undoes.
    assert all(weight.grad.any() for key, weight in layer.named_parameters() if not (per_codeword and "prior" in key))


@every_layer
def test_a_fit_ignores_masked_patches(name):
    inputs = bags(name)
    expected = LAYERS[name]().fit(*(x[:, :25] for x in inputs))
    for x in inputs:
        x[:, 25:] = torch.nan
    found = LAYERS[name]().fit(*inputs, mask=(torch.arange(40) < 25).expand(3, -1))
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@every_layer
@pytest.mark.parametrize("channels", [1, 3])
def test_a_feature_map_is_the_bag_of_its_cells(name, channels):
    inputs, mask = bags(name), torch.rand(3, 40) < 0.8
    maps, cells = [x.unflatten(1, (5, 8)).movedim(3, channels) for x in inputs], mask.view(3, 5, 8)
    expected = LAYERS[name]().fit(*inputs, mask=mask)(*inputs, mask=mask)
    torch.testing.assert_close(LAYERS[name]().fit(*maps, mask=cells)(*maps, mask=cells), 32 * expected)


def test_a_layer_between_a_timm_map_and_a_linear_layer_learns_under_a_stock_trainer():
    class Own(LightningModule):
        def __init__(self):
            super().__init__()
            trunk = timm.create_model("test_resnet", num_classes=0, global_pool="")
            layers = Projection(trunk.num_features, 16), FisherVector(16, 8), torch.nn.Linear(256, 3)
            self.network = torch.nn.Sequential(trunk, *layers)

        def training_step(self, batch):
            self.loss = torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])
            return self.loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer(max_epochs=10).fit(model := Own(), OwnData().train_dataloader())
    assert model.loss < 0.1


def test_whitening_gives_unit_variances():
    points = torch.randn(2000, 5) * torch.arange(1.0, 6)
    torch.testing.assert_close(Projection(5, 3, whiten=1).fit(points)(points).var(0), torch.ones(3), atol=0.01, rtol=0)


def test_layers_import_without_lightning_wandb_triton_or_our_datamodules():
    program = (
        "import sys, torch; from patchnet import VSAD, FisherVector; FisherVector(3, 2)(torch.randn(1, 5, 3));"
        "print(sorted({'lightning', 'wandb', 'triton', 'timm', 'datamodules'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
