import shutil

import open_clip
import pytest
import torch
from torch.nn.functional import normalize

from patchnet import PatchGrid, PatchNet, PatchNetError, SceneClassifier
from patchnet.backbones import open_clip_models
from tests.image_text import TOWERS, write_model
from tests.tiny import OwnData, changed, quick_fit, weights

WORDS = ["a bed", "tür", "sand"]


@pytest.mark.parametrize("kind", TOWERS)
@torch.no_grad()
def test_the_window_that_is_the_whole_image_has_open_clips_embedding(kind, tmp_path):
    name, images = write_model(tmp_path, kind), torch.rand(2, 3, 224, 224)
    network, clip = PatchNet(name, patch_resolution=None, words=WORDS), open_clip.create_model(name).eval()
    bag = network(images, PatchGrid(224, (224, 64), 2, False))
    expected = clip.encode_image((images - network.backbone.mean) / network.backbone.std, normalize=True)
    torch.testing.assert_close(bag.descriptors[:, 0], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(bag.descriptors[:, 4], bag.descriptors[:, 7], atol=1e-3)
    if kind != "siglip":
        texts = clip.encode_text(open_clip.get_tokenizer(name)(WORDS), normalize=True)
        torch.testing.assert_close(bag.logits[:, 0], clip.logit_scale.exp() * expected @ texts.T, atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_window_is_the_attention_pooling_of_its_own_tokens(siglip):
    network, images = PatchNet(siglip, patch_resolution=None, words=WORDS), torch.rand(1, 3, 224, 224)
    model = network.backbone.model
    tokens = model.forward_features((images - network.backbone.mean) / network.backbone.std).unflatten(1, (14, 14))
    found = network(images, PatchGrid(224, (64,), 2, False)).descriptors[:, 1]  # the top right corner
    torch.testing.assert_close(
        found, normalize(model.forward_head(tokens[:, :4, 10:].flatten(1, 2))), atol=1e-4, rtol=0
    )


def test_a_checkpoint_needs_neither_the_text_tower_nor_the_models_files(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    model = SceneClassifier.from_recipe("default", networks={"main": {"backbone": write_model(folder)}}, words=WORDS)
    run, image = quick_fit(model, OwnData(), tmp_path / "run"), OwnData().test[0][0]
    shutil.rmtree(folder)
    monkeypatch.setattr(open_clip_models, "_loaded", None)
    loaded = SceneClassifier.load_from_checkpoint(run.folder)
    assert loaded.predict(image)[0].probability == pytest.approx(model.predict(image)[0].probability, abs=1e-4)
    assert {codeword.name for codeword in loaded.explain(image)[0].codewords} == set(WORDS)
    assert not any("text" in key for key in loaded.state_dict())


def test_it_trains_end_to_end(tiny_backbones, tmp_path, monkeypatch):
    monkeypatch.setattr("patchnet.tasks.end_to_end.best_epoch", lambda epochs, *_: len(epochs) - 1)
    model = SceneClassifier(networks={"main": {"backbone": "ViT-B-16-SigLIP2", "depth": 1}}, words=WORDS)
    before = weights(model.backbones[0])
    quick_fit(model, OwnData(), tmp_path, epochs=1)
    moved = {".".join(key.split(".")[:3]) for key in changed(before, model.backbones[0])}
    assert {"words", "model.blocks.3"} <= moved and "model.blocks.2" not in moved


def test_words_need_a_network_that_reads(tiny_backbones):
    with pytest.raises(PatchNetError, match="image-text"):
        SceneClassifier.from_recipe("fast", words=WORDS)
    with pytest.raises(PatchNetError, match="image-text"):
        SceneClassifier.from_recipe("fast", prompts={"a": "a kitchen"})
