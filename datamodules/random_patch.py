"""Random patches that take their image's label."""

import os
from collections.abc import Mapping
from typing import Any

from datamodules.dense import DensePatchDataModule
from patchnet.random_patches import RandomPatches
from patchnet.settings import Patches, build


class RandomPatchDataModule(DensePatchDataModule):
    """Batches of patches (B, P, 3, resolution, resolution) in [0, 1], and one label for each image.

    The loaders decode each image once and move bytes; patches are cut and augmented after the move to the device.
    `files` are the other arguments of `DensePatchDataModule`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        patches: Patches | Mapping[str, Any] | None = None,
        **files: Any,
    ) -> None:
        self.patches = build(RandomPatches, patches)
        super().__init__(root, **{"image_size": self.patches.image_size, **files})

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if self.trainer is not None and self.trainer.state.stage is None:  # baselines and scores take whole images
            return batch
        return self.patches(batch[0], self.trainer is None or self.trainer.training), batch[1]
