import os
import shutil
import unicodedata
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageEnhance
from torch.utils.data import DataLoader
from torchvision import transforms

from datamodules import DensePatchDataModule, RandomPatchDataModule
from datamodules.scenes import draw_scene
from datamodules.splits import draw
from datamodules.workers import free_cores
from patchnet import PatchNetError
from patchnet.images.twins import Seen
from tests.tiny import PATCHES


def lay_out(root, folders, count=4):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            draw_scene("park", f"{folder} {number}").image.resize((64, 64)).save(root / folder / f"{number}.png")
    return root


def paths(data):
    return {split: data.images(split).paths for split in ("train", "val", "test")}


def test_drawn_splits_are_stratified_disjoint_and_seeded(scenes):
    data = DensePatchDataModule(scenes)
    assert [set(Counter(data.images(split).labels).values()) for split in ("train", "val", "test")] == [{8}, {1}, {2}]
    assert len({path for split in paths(data).values() for path in split}) == 33
    assert paths(DensePatchDataModule(scenes)) == paths(data) != paths(DensePatchDataModule(scenes, seed=1))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12)), min_size=1, max_size=60), st.floats(0, 0.9))
def test_a_draw_never_parts_a_group_or_empties_a_class(images, fraction):
    labels, groups = zip(*images)
    drawn = draw(list(range(len(images))), labels, groups, fraction, "seed")
    kept = set(range(len(images))) - drawn
    assert not {groups[row] for row in drawn} & {groups[row] for row in kept}
    assert {labels[row] for row in kept} == set(labels)


def test_a_burst_stays_on_one_side(tmp_path):
    for label in ("park", "lake"):
        (tmp_path / label).mkdir()
        for view in range(10):
            image = draw_scene(label, view).image
            for shot in range(3):
                moved = image.crop((3 * shot, 2 * shot, 244 + 3 * shot, 244 + 2 * shot))
                ImageEnhance.Brightness(moved).enhance(1 - shot / 20).save(tmp_path / label / f"{view}-{shot}.jpg")
    views = [{path.rsplit("-", 1)[0] for path in split} for split in paths(DensePatchDataModule(tmp_path)).values()]
    assert [len(split) for split in views] == [14, 2, 4]


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_given_splits_are_kept_and_classes_map_by_name(tmp_path, val):
    accent = unicodedata.normalize("NFD", "café")
    data = DensePatchDataModule(lay_out(tmp_path, ["Train/10", "Train/9", "Train/café", f"{val}/9", f"TEST/{accent}"]))
    assert [data.images(split).labels for split in ("val", "test")] == [[1] * 4, [2] * 4]
    assert data.classes == ["10", "9", "café"] and not data.drawn


def test_train_may_be_a_class_and_a_class_may_be_a_link(tmp_path):
    lay_out(tmp_path, ["photos/train", "photos/.thumbnails", "elsewhere/2024"])
    (tmp_path / "photos/bus").symlink_to(tmp_path / "elsewhere")
    data = DensePatchDataModule(tmp_path / "photos")
    data.setup()
    assert data.classes == ["bus", "train"]


def test_repeats_across_a_given_split_are_named_and_kept(tmp_path, caplog):
    lay_out(tmp_path, ["train/a", "train/b", "test/a", "test/b"])
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "test/b/again.png")
    data = DensePatchDataModule(tmp_path)
    assert len(data.images("test")) == 9
    assert caplog.text.count("again.png") == 2 and "under two labels" in caplog.text


@pytest.mark.parametrize(
    ("folders", "count", "message"),
    [
        (["c"], 0, "hold no photographs: .*c"),
        (["c"], 1, "only one image: c"),
        (["Hall"], 2, "differ only in case"),
    ],
)
def test_a_bad_class_is_named(tmp_path, folders, count, message):
    lay_out(lay_out(tmp_path, ["hall", "yard"]), folders, count)
    with pytest.raises(PatchNetError, match=message):
        DensePatchDataModule(tmp_path).setup()


def test_a_class_unknown_to_the_model_is_named(scenes):
    with pytest.raises(PatchNetError, match="does not know these classes: park"):
        DensePatchDataModule(scenes, classes=["harbour", "garden"]).setup()


def test_all_damaged_images_are_named_at_once(tmp_path):
    lay_out(tmp_path, ["a", "b"])
    for name in ("a/x.jpg", "b/y.png"):
        (tmp_path / name).write_bytes((tmp_path / "a/0.png").read_bytes()[:200])
    with pytest.raises(PatchNetError, match=r"2 unreadable images: .*x\.jpg.*y\.png"):
        DensePatchDataModule(tmp_path).setup()


def test_loaders_work_under_spawn(scenes):
    plain = DensePatchDataModule(scenes, image_size=32).test_dataloader()
    options = {"num_workers": 1, "worker_init_fn": plain.worker_init_fn, "multiprocessing_context": "spawn"}
    torch.testing.assert_close(list(DataLoader(plain.dataset, 16, **options)), list(plain))


def test_random_patches_are_cut_after_the_transfer(scenes):
    data = RandomPatchDataModule(scenes, PATCHES, batch_size=4)
    patches, labels = data.on_after_batch_transfer(next(iter(data.train_dataloader())))
    assert patches.shape == (4, 2, 3, 32, 32) and labels.shape == (4,)
    assert 0 <= patches.min() < patches.max() <= 1.001


def test_images_that_a_backbone_has_trained_on_are_not_held_out(scenes):
    earlier, later = DensePatchDataModule(scenes, seed=1), DensePatchDataModule(scenes)
    later.serve(SimpleNamespace(trained_on=Seen(*earlier.images("train").listing()[3:])))
    assert paths(later)["train"] == paths(earlier)["train"]


def test_a_transform_augments_the_training_images_alone(scenes):
    transform = transforms.Compose([transforms.RandomResizedCrop(40), transforms.Grayscale(), transforms.ToTensor()])
    plain, augmented = (DensePatchDataModule(scenes, image_size=32, transform=one) for one in (None, transform))
    images, _ = next(iter(augmented.train_dataloader()))
    assert images.shape == (16, 3, 32, 32) and torch.equal(images[:, 0], images[:, 2])
    torch.testing.assert_close(list(augmented.val_dataloader()), list(plain.val_dataloader()))


@pytest.mark.parametrize(
    ("environment", "workers"),
    [
        ({}, 31),
        ({"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "4", "SLURM_NTASKS": "2", "SLURM_JOB_NAME": "a"}, 7),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "a", "SLURM_CPUS_PER_TASK": "8"}, 7),
    ],
)
def test_cores_are_divided_among_the_processes_once(monkeypatch, environment, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert free_cores() == workers
