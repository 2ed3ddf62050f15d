"""predict, embed, explain and export. They start without Lightning."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from patchnet import files
from patchnet.errors import UNCALIBRATED, PatchNetError

if TYPE_CHECKING:
    from patchnet.nn.model import SceneModel


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, reads_images: bool = True) -> None:
        super().__init__(f"patchnet {command}", description=description)
        self.add_argument("model", metavar="MODEL", help="a run folder or a checkpoint")
        if reads_images:
            self.add_argument("paths", metavar="PATH", nargs="+", help="photographs, or folders of them at any depth")
            self.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps; by default the best there is")
            self.add_argument(
                "--precision", choices=["32", "bf16-mixed", "16-mixed"], default="32", help="of the networks"
            )

    def error(self, message: str) -> NoReturn:
        raise PatchNetError(f"{message}; see {self.prog} --help.")


class _Unreadable:
    """Names each file that cannot be read, and gives the exit code."""

    code = 0

    def __call__(self, error: Exception) -> None:
        print(f"patchnet: cannot read {error}", file=sys.stderr)
        self.code = 1


def predict(argv: list[str]) -> int:
    parser = _Parser("predict", "Label photographs, as CSV on stdout: path,label,probability.")
    parser.add_argument(
        "--top-k", "--top_k", type=int, default=1, metavar="K", help="also give the next likeliest classes"
    )
    parser.add_argument(
        "--threshold", type=float, default=0.0, metavar="P", help='answer "unsure" below this probability'
    )
    parser.add_argument("--format", choices=["csv", "jsonl"], default="csv")
    args, unreadable = parser.parse_intermixed_args(argv), _Unreadable()
    from patchnet.inference import prediction, writers

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with _loaded(args) as model:
        found = prediction.predict(model, args.paths, args.top_k, args.threshold, unreadable)
        if args.format == "csv":
            writers.write_csv(found, sys.stdout, min(args.top_k, len(model.classes)))
        else:
            writers.write_json_lines(found, sys.stdout)
    return unreadable.code


def embed(argv: list[str]) -> int:
    parser = _Parser(
        "embed", "Write unit-length codes, as the arrays `paths` and `codes`, and the `model`'s fingerprint."
    )
    parser.add_argument("--out", required=True, metavar="FILE.npz")
    parser.add_argument("--dimensions", type=int, metavar="D", help="reduce the codes to this width")
    args, unreadable = parser.parse_intermixed_args(argv), _Unreadable()
    out = _output(args, ".npz")
    from patchnet.inference import prediction, writers

    with _loaded(args) as model:
        count = writers.write_codes(
            prediction.embed(model, args.paths, args.dimensions, unreadable), out, model.fingerprint()
        )
    if count:
        print(f"Wrote {count} codes to {out}.", file=sys.stderr)
    return unreadable.code


def explain(argv: list[str]) -> int:
    parser = _Parser("explain", "Write each photograph's heat map, and a page of the codewords for and against.")
    parser.add_argument("--out", required=True, metavar="DIR", type=lambda name: Path(name).expanduser())
    parser.add_argument("--label", metavar="CLASS", help="explain this class instead of the likeliest")
    args, unreadable = parser.parse_intermixed_args(argv), _Unreadable()
    from patchnet.inference import explanation
    from patchnet.report.explanation_page import PAGE, write_explanations

    with _loaded(args) as model:
        if write_explanations(
            explanation.explain(model, args.paths, args.label, unreadable), args.out, model.calibrated
        ):
            print(f"Open {args.out / PAGE}.", file=sys.stderr)
    return unreadable.code


def export(argv: list[str]) -> int:
    parser = _Parser("export", "Write one ONNX file, from RGB in [0, 1] to probabilities.", reads_images=False)
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    args = parser.parse_args(argv)
    out = _output(args, ".onnx")
    from patchnet.inference.export import export_onnx
    from patchnet.nn.model import load_model

    model = load_model(args.model)
    export_onnx(model, out)
    side = model.encoder.image_size
    print(f"Wrote {out}: images (B, 3, {side}, {side}) to probabilities (B, {len(model.classes)}).", file=sys.stderr)
    return 0


def _output(args: argparse.Namespace, suffix: str) -> Path:
    """The suffix keeps a slip of the hand from replacing a model or a photograph."""
    if Path(args.out).suffix.lower() != suffix:
        raise PatchNetError(f"--out must name a {suffix} file, not {args.out}.")
    return files.output(args.out, args.model)


@contextmanager
def _loaded(args: argparse.Namespace) -> Iterator["SceneModel"]:
    import torch

    from patchnet.nn.model import load_model

    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        device = torch.zeros(0, device=best if args.device == "auto" else args.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PatchNetError(f"There is no device {args.device!r} here; try --device {best}.") from error
    model = load_model(args.model).to(device)
    if not model.calibrated:
        print(f"patchnet: {UNCALIBRATED}", file=sys.stderr)
    dtype = torch.float16 if args.precision == "16-mixed" else torch.bfloat16
    with torch.autocast(device.type, dtype, enabled=args.precision != "32"):
        yield model
