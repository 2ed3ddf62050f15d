"""The names of our files, reading a list, and writing so that a kill or a full disk leaves the old file whole."""

import os
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchnet.errors import PatchNetError

MOST_LIST_BYTES = 2 * 10**9
PARTIAL = ".partial"
MODEL, PATCHNET, CONFIG, METRICS, REPORT = "model.ckpt", "patchnet.ckpt", "config.yaml", "metrics.json", "report.html"
PREDICTIONS, SUSPECTS, EXPLANATIONS = "predictions.csv", "suspects.csv", "explanations.jsonl"
RESULTS = (MODEL, PATCHNET, METRICS, REPORT, PREDICTIONS, SUSPECTS)
OWN = ".patchnet"  # in a run folder: its lock, and what a resumed run needs


def read_text(path: Path) -> str:
    if not path.is_file():
        raise PatchNetError(f"There is no list at {path}.")
    if path.stat().st_size > MOST_LIST_BYTES:
        raise PatchNetError(f"{path} is over the limit of {MOST_LIST_BYTES // 10**9} GB for a list.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PatchNetError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8).") from error


def tidy(name: str) -> str:
    """One spelling for accents, which macOS writes apart from their letters, and for spaces and padding."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", " ").split())


def is_run(folder: Path) -> bool:
    return (folder / OWN).is_dir() or ((folder / MODEL).is_file() and (folder / CONFIG).is_file())


def output(name: str | os.PathLike[str], model: str | os.PathLike[str] | None = None) -> Path:
    """A path that the user has asked us to write, unless that would replace one of a run's files or the `model`."""
    path = Path(name).expanduser()
    real = path.resolve()
    in_run = is_run(real.parent) or any(is_run(part) for part in real.parent.glob("partition-01"))
    if (in_run and real.name.lower() in (CONFIG, *RESULTS)) or (model and real == Path(model).expanduser().resolve()):
        raise PatchNetError(f"{path} is one of a run's own files, which are never overwritten; choose another name.")
    return path


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block has ended well.

    With `durable`, the data reaches the disk first, so the file also survives a power cut.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise PatchNetError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another place."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write(path: Path, content: str | bytes | memoryview, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
