"""Checkpoints of earlier formats, as the present one. A migrated model computes what it did before."""

from typing import Any

from patchnet.images.twins import Seen


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """`content`, changed in place."""
    if content["patchnet"]["format"] == 1:
        _from_first(content["patchnet"])
        if "optimizer_states" in content:  # of a stock Trainer; they belong to another loss and schedule
            content.update(optimizer_states=[], lr_schedulers=[], best={}, history=[])
    return content


def _from_first(header: dict[str, Any]) -> None:
    # Only the files' digests were kept, and none at all of a user's own DataModule.
    header.update(format=2, seen=Seen(header["seen"], complete=bool(len(header["seen"])))._asdict())
    for origin in header["origins"].values() if header["kind"] == "scene" else [header["origin"]]:
        origin["layers"] = "format 1"
    if header["kind"] == "scene":
        header["finetune"].pop("refit_head")
        header["head"]["prior"] = "data"
        header.update(image_size=header["grid"]["image_size"], trained_on={}, prompts={}, calibrated=True)
        header["lacks"] = ["head.centre", "head.class_means", "head.class_offsets"]  # so all pictures are familiar
