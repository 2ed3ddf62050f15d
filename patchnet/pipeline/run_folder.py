"""A run's folder: held by one process, never overwritten, and cleared only of what the run itself made."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import filelock
import yaml

from patchnet import checkpoint, files, ranks
from patchnet.cache import digest
from patchnet.errors import PatchNetError, some
from patchnet.pipeline.state import RunState
from patchnet.progress import log

# Settings of the machine and not of the result, which a resumed run may change.
INCIDENTAL = (
    "out resume save_minutes wandb model.cache model.backend data.root data.unlabelled data.workers trainer.accelerator"
    " trainer.devices trainer.num_nodes trainer.strategy trainer.callbacks trainer.logger trainer.plugins"
)
OWN_CONFIG = "config-run.yaml"  # where the user keeps a config.yaml of their own in the folder


class RunFolder:
    """`state` is the same on every rank, and the first rank alone writes. Choosing the folder does not yet make it."""

    def __init__(self, out: str | os.PathLike[str] | None, name: str, config: Mapping[str, Any], resume: bool) -> None:
        self.config, self.resume, self.named = dict(config), resume, out is not None
        self.settings = json.loads(json.dumps(_settings(config)))
        if out is None:
            out = (
                Path("runs") / f"{name}-{digest(sorted(self.settings.items()), config.get('data', {}).get('root'))[:6]}"
            )
        self.path, self.id, self.state = Path(out).expanduser(), "", RunState()
        self.made: list[Path] = []
        self.lock: filelock.BaseFileLock | None = None
        self.path = ranks.on_first(self._choose)

    @property
    def progress(self) -> Path:
        """Holds the checkpoints of an unfinished run."""
        return self.path / files.OWN / "progress"

    def claim(self, data: str) -> dict[str, Any] | None:
        """Start the run or take it up, and give its metrics if it has ended. `data` is a digest of the splits."""
        self.path, self.id, self.state, metrics = ranks.on_first(lambda: self._claim(data))
        return metrics

    def save(self) -> None:
        ranks.on_first(lambda: checkpoint.save(self.state, self.progress / "state.pt"))

    def finish(self, metrics: Mapping[str, Any]) -> None:
        """metrics.json comes last, and so marks a whole run."""
        files.write(self.path / files.METRICS, json.dumps(metrics, indent=2) + "\n")
        shutil.rmtree(self.progress, ignore_errors=True)

    def release(self, abandon: bool) -> None:
        """To `abandon` is to take back a new run without a result, so that the mended command can use its name."""
        if self.lock is not None:
            self.lock.release()
        if abandon and not any(self.progress.glob("*.ckpt")) and not self._holds(files.RESULTS):
            for path in self.made:
                with suppress(OSError):
                    path.rmdir() if path == self.path else shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _choose(self) -> Path:
        if not self.named:
            taken = list(takewhile(Path.exists, self._numbered()))
            self.path = taken[-1] if taken and self.resume else self.path
        if self.path.exists() and (self.named or self.resume):
            self._check()
        return self.path

    def _check(self) -> dict[str, Any] | None:
        """What the run in the folder was started with, if there is one that this one may continue."""
        path, record = self.path, self.path / files.OWN / "run.json"
        if self.resume and record.exists():
            old = json.loads(record.read_bytes())
            if changed := [
                key for key in old["settings"] | self.settings if old["settings"].get(key) != self.settings.get(key)
            ]:
                raise PatchNetError(f"{path} was started with other settings ({some(changed)}); choose another --out.")
            return dict(old)
        others = path.is_dir() and not self.resume and any(entry.name[0] != "." for entry in path.iterdir())
        if not path.is_dir() or others or record.exists() or self._holds((*files.RESULTS, "progress/state.pt")):
            remedy = "add --resume to continue it, or choose" if record.exists() else "choose"
            raise PatchNetError(f"{path} exists already and is never overwritten; {remedy} another --out.")
        return None

    def _claim(self, data: str) -> tuple[Path, str, RunState, dict[str, Any] | None]:
        try:
            new = self._make()
            self.lock = filelock.FileLock(self.path / files.OWN / "lock", timeout=0, thread_local=False)
            self.lock.acquire()
        except filelock.Timeout:
            raise PatchNetError(f"Another process is running in {self.path}; wait, or choose another --out.") from None
        except OSError as error:
            raise PatchNetError(f"Cannot make {self.path}: {error.strerror}. Choose another --out.") from error
        if (old := self._check()) is not None:
            if old["data"] != data:
                raise PatchNetError(f"{self.path} was started on other images or labels; choose another --out.")
            state, metrics = self.progress / "state.pt", self.path / files.METRICS
            finished = json.loads(metrics.read_bytes()) if metrics.exists() else None
            return self.path, old["id"], RunState.load(state) if state.exists() else RunState(), finished
        config = self.path / (OWN_CONFIG if self._holds([files.CONFIG]) else files.CONFIG)
        if config.name == OWN_CONFIG:
            log.info("%s stays as it is; all of this run's settings are in %s.", self.path / files.CONFIG, config)
        self.made = [path for path in (config, self.path / "wandb") if not path.exists()] + [
            self.path / files.OWN,
            *new,
        ]
        record = {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4), "data": data, "settings": self.settings}
        if not config.exists():
            files.write(config, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
        files.write(self.path / files.OWN / "run.json", json.dumps(record))
        return self.path, str(record["id"]), RunState(), None

    def _make(self) -> list[Path]:
        """The folder, if it is new. Making one is atomic, so runs that start together get different numbers."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path in [self.path] if self.named or self.resume else self._numbered():
            with suppress(FileExistsError):
                path.mkdir()
                self.path = path
                return [path]
        return []

    def _holds(self, names: Any) -> bool:
        return any((self.path / name).exists() for name in names)

    def _numbered(self) -> Iterator[Path]:
        return (self.path.with_name(f"{self.path.name}-{n}") if n > 1 else self.path for n in count(1))


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings that decide the result, by their flags' names."""
    found = {}
    for key, value in config.items():
        if (name := f"{prefix}{key}") not in INCIDENTAL.split():
            found.update(_settings(value, f"{name}.") if isinstance(value, Mapping) else {name: value})
    return found
