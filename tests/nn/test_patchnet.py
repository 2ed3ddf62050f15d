import pytest
import torch
import torchvision
from torch import nn
from torch.nn.functional import interpolate

from patchnet import PatchGrid, PatchNet
from patchnet.images import read_image
from tests.tiny import classifier

GRID = PatchGrid(64, (32, 48), 3, mirror=True)


def normalised(network, images):
    return (images - network.backbone.mean) / network.backbone.std


def test_the_papers_grid():
    grid = PatchGrid(256, range(64, 193, 16), 10, True)
    assert len(grid) == len(grid.boxes) == 1800
    assert grid.offsets(64) == [round(i * 192 / 9) for i in range(10)]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_true_crops_are_the_backbone_on_patches_cut_by_hand(name):
    network, images = PatchNet(name, pretrained=False, patch_resolution=64, crops=True), torch.rand(2, 3, 64, 64)
    bag = network(images, GRID)
    for index, (left, top, right, bottom) in enumerate(bag.boxes.tolist()):
        patch = interpolate(images[..., top:bottom, left:right], 64, mode="bilinear", antialias=True)
        expected = network.backbone.model(normalised(network, patch.flip(-1) if index // 9 % 2 else patch))
        torch.testing.assert_close(bag.logits[:, index], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("stride", [4, 8, 16])
@pytest.mark.parametrize("crops", [False, True])
def test_boxes_agree_across_strides_and_under_mirroring(stride, crops):
    network = PatchNet(nn.AvgPool2d(stride), resolution=64, patch_resolution=96, crops=crops)
    ramp = (torch.arange(64) + 0.5) / 64
    image = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.zeros(64, 64)])[None]
    bag = network(image, GRID)
    places = 64 * (bag.descriptors[0] * network.backbone.std.flatten() + network.backbone.mean.flatten())[:, :2]
    torch.testing.assert_close(places, (bag.boxes[:, :2] + bag.boxes[:, 2:]) / 2, atol=0.3, rtol=0)


def test_a_torchvision_model_keeps_its_classifier():
    module, images = torchvision.models.resnet18(num_classes=7).eval(), torch.rand(1, 3, 64, 64)
    network = PatchNet(module, resolution=64, patch_resolution=None)
    logits = network(images, PatchGrid(64, (64,), 1, False)).logits[:, 0]
    torch.testing.assert_close(logits, module(normalised(network, images)), atol=1e-4, rtol=1e-3)


def test_a_network_above_the_grids_size_gets_real_pixels(scenes):
    model = classifier(networks={"main": {"resolution": 128}}, branches={"vsad": None})
    backbone, seen = model.backbones[0], []
    backbone.model.conv1[0].register_forward_hook(lambda _, given, __: seen.append(given[0]))
    model.model.set_classes(["a", "b"])
    model.predict(scenes / "park/000.png")
    torch.testing.assert_close(
        seen[0][0] * backbone.std + backbone.mean, read_image(scenes / "park/000.png", 128) / 255
    )


def test_the_whole_model_runs_on_the_meta_device():
    encodings = ("fisher", "vlad", "soft-vlad", "dirichlet")
    model = classifier(
        networks={"vit": {"backbone": "test_vit", "pretrained": False, "patch_resolution": 32, "crops": True}},
        branches={name: {"encoding": name, "codewords": 3, "width": 4, "network": "vit"} for name in encodings},
        grid={"mirror": True},
    ).model
    model.set_classes(["a", "b"])
    scores = model.to("meta")(torch.zeros(2, 3, 80, 70, device="meta"))
    scores.sum().backward()
    assert scores.shape == (2, 2) and model.encoder.branches["vsad"].projection.directions.grad.is_meta


@pytest.mark.parametrize(("name", "stride", "side"), [("resnet18", 32, 160), ("vit_small_patch14_dinov2", 14, 154)])
def test_a_pass_has_a_whole_number_of_cells(name, stride, side):
    network = PatchNet(name, pretrained=False, patch_resolution=112)
    assert (network.backbone.stride, network.resolution(PatchGrid(), 192)) == (stride, side)
