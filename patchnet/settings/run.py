"""Where a run's images come from, and where its features and figures go."""

from dataclasses import dataclass
from typing import Literal

from patchnet.settings.checking import require

Layout = Literal["auto", "folders", "table", "indoor67", "sun397", "places365", "places205", "caltech256", "imagenet"]


@dataclass(frozen=True)
class Data:
    """Labelled photographs on disk.

    Args:
        root: Class folders, with or without train, val and test above them; a path,label table; or a published data
            set. Null for synthetic demo scenes.
        layout: How the root is laid out.
        batch_size: Images in a batch, on each device; null for what suits the device.
        workers: Decoding processes; null for none on a CPU, and the free cores beside a GPU.
        test_fraction: Share of each class to draw as the test split, if the data has none.
        val_fraction: Share of the remaining training images to draw for validation, if the data has none.
        per_class: Use at most this many training images of each class, drawn validation images included.
        test_per_class: Use at most this many test images of each class.
        partition: Which of SUN397's ten.
        seed: Of the drawn splits.
        check: Look at every listed image before the splits are drawn, and not only at those that are used.
        unlabelled: A folder of photographs without labels, for a teacher to label.
    """

    root: str | None = None
    layout: Layout = "auto"
    batch_size: int | None = None
    workers: int | None = None
    test_fraction: float = 0.2
    val_fraction: float = 0.1
    per_class: int | None = None
    test_per_class: int | None = None
    partition: int = 1
    seed: int = 0
    check: bool = True
    unlabelled: str | None = None

    def __post_init__(self) -> None:
        fractions, counts = (self.test_fraction, self.val_fraction), (self.per_class, self.test_per_class)
        require(all(0 <= share < 1 for share in fractions), "test_fraction and val_fraction must lie in [0, 1)")
        positive = all(count is None or count >= 1 for count in (self.batch_size, *counts))
        require(positive, "batch_size, per_class and test_per_class must be 1 or more")
        require(self.root != "", "the data's root is empty; give a folder, or leave it out for the demo")


@dataclass(frozen=True)
class Cache:
    """The feature cache on disk. It saves time, and never changes a result.

    Args:
        dir: Its folder; null for $PATCHNET_CACHE, or else the user's cache folder.
        max_gb: Its size; 0 turns it off. The features that were used longest ago make room.
    """

    dir: str | None = None
    max_gb: float = 50.0


@dataclass(frozen=True)
class Tracking:
    """Logging to wandb. Without a project, the run stays offline in the run folder.

    Args:
        project: Log online, to this project.
        entity: The team or user that owns it.
        name: The run's name.
        group: Its group.
        tags: Its tags, as in [small,baseline].
        images: Also log photographs: the most confident mistakes.
        model: Also log the checkpoint as an artifact.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] | str | None = None
    images: bool = False
    model: bool = False
