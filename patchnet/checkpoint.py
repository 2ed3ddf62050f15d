"""The checkpoint file: tensors and plain data under a format version. docs/checkpoints.md describes it."""

import io
import os
from pathlib import Path
from typing import Any, Literal

import torch

from patchnet import files
from patchnet.errors import PatchNetError
from patchnet.migration import upgraded

FORMAT = 2
Kind = Literal["scene", "patch"]


def header(kind: Kind, description: dict[str, Any]) -> dict[str, Any]:
    """The entry that marks a checkpoint as ours, and holds all that rebuilds its module."""
    return {"patchnet": {"format": FORMAT, "kind": kind, **description}}


def save(content: object, path: str | os.PathLike[str]) -> None:
    buffer = io.BytesIO()  # torch's own writer reports a full disk as a bare RuntimeError
    torch.save(content, buffer)
    files.write(Path(path).expanduser(), buffer.getbuffer())


def load(path: str | os.PathLike[str], kind: Kind | None) -> dict[str, Any]:
    """The checkpoint in a file or a run folder, on the CPU. It must be of this `kind`, if one is given."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = path / files.MODEL
    if not path.is_file():
        raise PatchNetError(f"There is no model at {path}; give a finished run's folder or its {files.MODEL}.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # the unpickler's errors depend on where the file stops making sense
        raise PatchNetError(f"{path} is cut off, damaged or not a patchnet checkpoint; copy it again.") from error
    found = content.get("patchnet") if isinstance(content, dict) else None
    if not isinstance(found, dict) or not isinstance(found.get("format"), int) or "state_dict" not in content:
        raise PatchNetError(f"{path} is not a patchnet checkpoint. Other weights go in a network's `weights` setting.")
    if found["format"] > FORMAT:
        raise PatchNetError(f"{path} has format {found['format']}, newer than this version reads; upgrade patchnet.")
    if kind is not None and found.get("kind") != kind:
        if kind == "scene":
            raise PatchNetError(f"{path} is a PatchNet from `pretrain`; give it to `patchnet fit` as a backbone.")
        raise PatchNetError(f"{path} is a scene classifier from `fit`; a backbone comes from `patchnet pretrain`.")
    return upgraded(dict(content))


def restore(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip()[:200]
        raise PatchNetError(f"The checkpoint's weights do not fit the model that it describes: {detail}") from error
