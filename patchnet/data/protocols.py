"""What a DataModule and its datasets may offer beyond Lightning's own hooks. All of it is optional."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from patchnet.images.twins import Seen
from patchnet.settings import Cache


class Listing(NamedTuple):
    """What is known of a dataset's images without loading them, in the dataset's order."""

    paths: list[str]  # empty strings where there are no files
    labels: list[int]
    groups: list[Any]  # images that belong together have the same value, or else None
    digests: Tensor  # (n), as in `Seen`
    signatures: Tensor


@runtime_checkable
class ListedImages(Protocol):
    """A Dataset of files. Its features are looked up in the cache without decoding an image."""

    def listing(self) -> Listing: ...

    def plain(self) -> Dataset[Any]:
        """The same images without augmentation; itself if it has none."""


class Learner(Protocol):
    """What a DataModule may ask of the model that it serves."""

    cache: Cache

    @property
    def classes(self) -> list[str]: ...

    @property
    def image_size(self) -> int: ...

    @property
    def trained_on(self) -> Seen: ...

    def cached_loader(self, split: str) -> DataLoader[Any] | None:
        """During training, a loader that reads cached features in place of the split's images."""


@runtime_checkable
class UnlabelledData(Protocol):
    """A DataModule with further photographs for a teacher to label."""

    def unlabelled_dataloader(self) -> DataLoader[Any] | None:
        """Batches as in the other splits, with the label -1."""


@runtime_checkable
class SceneData(Protocol):
    """A DataModule that draws its own splits, and fits its images to the model."""

    classes: list[str]
    batch_size: int | None  # None leaves it to the device
    synthetic: bool
    left_out: int  # images that are in no split, as a model under test has seen them

    @property
    def drawn(self) -> list[str]:
        """The splits that it took from the training images. A final fit may use a drawn validation split."""

    def serve(self, model: Learner, seen: Seen | None = None) -> None:
        """Called before `setup`, where no Trainer names the model. For a test, `seen` is what it was fitted on."""
