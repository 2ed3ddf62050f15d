"""Every family, with random weights, against timm's own outputs."""

from dataclasses import asdict

import pytest
import torch

from patchnet import PatchGrid, PatchNet
from patchnet.backbones import rebuild_backbone
from patchnet.backbones.timm_models import from_timm

CONVOLUTIONAL = (
    "test_resnet test_convnext test_efficientnet test_nfnet test_byobnet test_mambaout mobilenetv3_small_050"
    " regnetx_002 ghostnet_050 repvit_m0_9 poolformer_s12 mobilevit_xxs fastvit_t8 pvt_v2_b0"
)
TOKENS = (
    "test_vit deit_tiny_distilled_patch16_224 vit_small_patch14_reg4_dinov2 vit_small_patch16_dinov3"
    " eva02_tiny_patch14_224 vit_pe_core_tiny_patch16_384 vit_small_patch16_rope_224 xcit_nano_12_p16_224"
)
FIXED = (
    "swin_tiny_patch4_window7_224 levit_128s hiera_tiny_224 coat_lite_tiny coat_tiny cait_xxs24_224 pit_ti_224"
    " mixer_s32_224 convit_tiny efficientformer_l1 efficientvit_m0 crossvit_9_240"
)


@pytest.mark.parametrize("name", f"{CONVOLUTIONAL} {TOKENS} {FIXED}".split())
@torch.no_grad()
def test_a_family(name):
    network = PatchNet(name, pretrained=False, resolution=64)
    backbone, model, last = network.backbone, network.backbone.model, network.backbone.last
    for weight in model.parameters():  # many blocks start as the identity, which would hide a wrong way through them
        weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    images = torch.rand(1, 3, *[network.resolution(PatchGrid())] * 2)
    given = (images - backbone.mean) / backbone.std
    outputs, final = backbone.run(images, range(last + 2)), model.forward_features(given)
    torch.testing.assert_close(outputs[last + 1], model.forward_head(final, pre_logits=True), atol=1e-4, rtol=1e-3)
    if backbone.classes:
        torch.testing.assert_close(backbone(images), model(given), atol=1e-4, rtol=1e-3)

    # Each of timm's own maps in the middle is one of ours, cell for cell.
    maps = [backbone.feature_map(outputs[layer], layer) for layer in range(last + 1)]
    assert last >= 2 and [found.shape[-1] for found in maps] == backbone.channels
    theirs = model.forward_intermediates(given, intermediates_only=True)[-2].permute(0, 2, 3, 1)
    either = (theirs, torch.nn.functional.layer_norm(theirs, theirs.shape[-1:]))
    assert any(x.shape == theirs.shape and torch.allclose(x, y, atol=1e-3, rtol=1e-3) for x in maps for y in either)

    if backbone.resumable:
        resumed = backbone.run(outputs[last - 2], [last + 1], start=last - 1)
        torch.testing.assert_close(resumed[last + 1], outputs[last + 1], atol=1e-4, rtol=1e-3)
    assert 0 < len(backbone.weights_after(last - 1)) < len(backbone.weights_after(-1))

    bag = network(images, PatchGrid(256, (192, 256), 2, False))  # at the default patch_resolution
    assert bag.descriptors.shape == (1, 8, backbone.window_width) and bag.logits.shape == (1, 8, backbone.classes)
    assert not torch.equal(bag.descriptors[0, 0], bag.descriptors[0, 3])
    assert rebuild_backbone(asdict(backbone.origin), None).channels == backbone.channels


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "mobilenetv3_small_050", "vgg11"])
@torch.no_grad()
def test_the_window_that_is_the_whole_image_has_the_networks_own_logits(name):
    network, images = PatchNet(name, pretrained=False, patch_resolution=None), torch.rand(1, 3, 224, 224)
    own = network.backbone.model((images - network.backbone.mean) / network.backbone.std)
    torch.testing.assert_close(
        network(images, PatchGrid(224, (224,), 1, False)).logits[:, 0], own, atol=1e-4, rtol=1e-3
    )


def test_a_projection_into_a_text_space_is_no_classifier():
    assert from_timm("vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", False, None, 32).classes == 0
