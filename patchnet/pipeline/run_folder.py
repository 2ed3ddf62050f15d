"""A run's folder: claimed once, never overwritten, and holding what a resumed run needs."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
import yaml

from patchnet import checkpoint, files, ranks
from patchnet.errors import PatchNetError, some
from patchnet.tasks.cache import digest

CONFIG, METRICS, REPORT, PROGRESS = "config.yaml", "metrics.json", "report.html", "progress"
# Settings of the machine and not of the result, which a resumed run may change.
INCIDENTAL = (
    "out resume save_minutes wandb model.cache data.root data.workers trainer.accelerator trainer.devices"
    " trainer.num_nodes trainer.strategy trainer.callbacks trainer.logger trainer.plugins"
)


class RunFolder:
    """`state` is the same on every rank, and the first rank alone writes. Choosing the folder does not yet make it."""

    def __init__(self, out: str | os.PathLike[str] | None, name: str, config: Mapping[str, Any], resume: bool) -> None:
        self.config, self.resume, self.named = dict(config), resume, out is not None
        if out is None:
            root = config.get("data", {}).get("root")
            out = Path("runs") / f"{name}-{digest(sorted(_settings(config).items()), root)[:6]}"
        self.path = Path(out).expanduser()
        self.state: dict[str, Any] = {}
        self.is_new = False
        self.path = ranks.on_first(self._choose)

    @property
    def progress(self) -> Path:
        return self.path / PROGRESS

    def finished(self) -> dict[str, Any] | None:
        """The metrics of a run that has ended."""
        path = self.path / METRICS
        return ranks.on_first(lambda: json.loads(path.read_bytes()) if self.resume and path.exists() else None)

    def claim(self, data: str) -> None:
        """Start the run or take it up. `data` is a digest of the splits, which must not change in between."""
        self.path, self.is_new, self.state = ranks.on_first(lambda: self._claim(data))

    def save(self, **changes: Any) -> None:
        self.state.update(changes)
        ranks.on_first(lambda: checkpoint.save(self.state, self.progress / "state.pt"))

    def finish(self, metrics: Mapping[str, Any]) -> None:
        """metrics.json comes last, and so marks a whole run."""

        def write() -> None:
            files.write(self.path / METRICS, json.dumps(metrics, indent=2) + "\n")
            shutil.rmtree(self.progress, ignore_errors=True)

        ranks.on_first(write)

    def abandon(self) -> None:
        """Take back a new run that has no result yet, so that the mended command can use its name."""
        if self.is_new and ranks.is_first() and not any(self.path.rglob("*.ckpt")):
            for own in (self.progress, self.path / "wandb"):
                shutil.rmtree(own, ignore_errors=True)
            (self.path / CONFIG).unlink(missing_ok=True)
            if not any(self.path.iterdir()) and self.path.resolve() != Path.cwd():
                self.path.rmdir()

    def _choose(self) -> Path:
        path = self.path
        if not self.named:
            taken = list(takewhile(Path.exists, self._numbered()))
            path = taken[-1] if taken and self.resume else path
        if not path.exists() or not (self.named or self.resume):
            return path
        if self.resume and (path / CONFIG).is_file():
            old, new = _settings(yaml.safe_load((path / CONFIG).read_bytes())), _settings(self.config)
            if changed := [key for key in {**old, **new} if old.get(key) != new.get(key)]:
                raise PatchNetError(f"{path} was started with other settings ({some(changed)}); choose another --out.")
        elif not path.is_dir() or any(not (self.resume and entry.name == PROGRESS) for entry in _visible(path)):
            remedy = "add --resume to continue it, or choose" if (path / CONFIG).exists() else "choose"
            raise PatchNetError(f"{path} exists already and is never overwritten; {remedy} another --out.")
        return path

    def _claim(self, data: str) -> tuple[Path, bool, dict[str, Any]]:
        saved = self.progress / "state.pt"
        if self.resume and saved.exists():
            state = torch.load(saved, weights_only=True)
            if state["data"] != data:
                raise PatchNetError(f"The images have changed since {self.path} was started; choose another --out.")
            return self.path, False, state
        try:
            path = self._make()
        except FileExistsError:
            raise PatchNetError(f"Another run has just taken {self.path}; choose another --out.") from None
        except OSError as error:
            raise PatchNetError(f"Cannot make {self.path}: {error.strerror}. Choose another --out.") from error
        state = {
            "data": data,
            "id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4),
            "stages": {},
            "seconds": {},
        }
        files.write(path / CONFIG, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
        checkpoint.save(state, path / PROGRESS / "state.pt")
        return path, True, state

    def _make(self) -> Path:
        """Making a folder is atomic, so of two runs that start together only one gets it."""
        path = self.path
        if not (self.named or self.resume):
            for path in self._numbered():
                with suppress(FileExistsError):
                    path.mkdir(parents=True)
                    break
                path.parent.mkdir(exist_ok=True)  # raises if it is a file in the way
        (path / PROGRESS).mkdir(parents=True, exist_ok=self.resume)
        return path

    def _numbered(self) -> Iterator[Path]:
        return (self.path.with_name(f"{self.path.name}-{n}") if n > 1 else self.path for n in count(1))


def _visible(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".")]


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings that decide the result, by their flags' names."""
    found = {}
    for key, value in config.items():
        if (name := prefix + key) not in INCIDENTAL.split():
            found.update(_settings(value, f"{name}.") if isinstance(value, Mapping) else {name: value})
    return found
