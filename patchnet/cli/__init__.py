"""The `patchnet` command. A command's own module, and torch with it, is imported only once it is chosen."""

import argparse
import ctypes
import logging
import os
import platform
import sys
from collections.abc import Sequence
from importlib import import_module

from patchnet import __version__
from patchnet.errors import PatchNetError, first_line

COMMANDS = {
    "fit": ("training", "fit a scene classifier to labelled photographs"),
    "pretrain": ("training", "train a PatchNet under weak supervision"),
    "test": ("training", "score a model on labelled photographs"),
    "predict": ("using", "label photographs"),
    "embed": ("using", "write their codes, for retrieval"),
    "explain": ("using", "show why each gets its label"),
    "export": ("using", "write a model as one ONNX file"),
}
EXAMPLE = """example:
  patchnet fit --data.root photos --out run
  patchnet predict run new-photos > labels.csv

Each command has its own --help."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    listed = "\n".join(f"  {name:10}{about}" for name, (_, about) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="patchnet",
        usage="patchnet COMMAND ...",
        description=f"Scene recognition from bags of patches.\n\ncommands:\n{listed}",
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=__version__)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    keep_freed_memory()
    log, handler = logging.getLogger("patchnet"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return int(getattr(import_module(f"patchnet.cli.{COMMANDS[command][0]}"), command)(argv[1:]))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _fail("Interrupted." + " --resume continues the run." * (command in ("fit", "pretrain")), 130)
    except PatchNetError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.strerror or first_line(error)}: {error.filename or 'the output'}.")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        return _fail("The device is out of memory; lower --data.batch_size, or use a smaller recipe.")
    finally:
        log.removeHandler(handler)


def _fail(message: str, code: int = 2) -> int:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"patchnet: {' '.join(message.splitlines())}", file=sys.stderr)
    return code


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, so a network's every layer would pay for its pages again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
