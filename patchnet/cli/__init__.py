"""The `patchnet` command. A command's own module, and torch with it, is imported only once it is chosen."""

import argparse
import ctypes
import logging
import os
import platform
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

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
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv.insert(0, _implied_command(argv))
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
        home = COMMANDS[command][0]
        given = import_module("patchnet.cli.parsing").parse(command, argv[1:]) if home == "training" else argv[1:]
        return int(getattr(import_module(f"patchnet.cli.{home}"), command)(given))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _fail("Interrupted." + " --resume continues the run." * (command in ("fit", "pretrain")), 130)
    except PatchNetError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.strerror or first_line(error)}: {error.filename or 'the output'}.")
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise
        return _fail("Out of memory; lower --data.batch_size, or use fewer patches, codewords or a smaller recipe.")
    finally:
        log.removeHandler(handler)


def _implied_command(flags: list[str]) -> str:
    """As in `train.py --config fast`."""
    from patchnet.cli.parsing import configs_in, has_teacher

    named = any(Path(name).name.startswith("pretrain") for name in configs_in([*flags, "-"]))
    return "pretrain" if named or has_teacher(flags) else "fit"


def _fail(message: str, code: int = 2) -> int:
    """Every process speaks, as the one that fails may be the only one to know why."""
    rank = next(filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID"))), "0")
    print(f"patchnet{f' (rank {rank})' * (rank != '0')}: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)
    return code


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, so a network's every layer would pay for its pages again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
