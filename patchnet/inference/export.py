"""The whole model as one ONNX file."""

import json
import logging
import os
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from patchnet import files
from patchnet.errors import PatchNetError, first_line
from patchnet.nn.model import SceneModel

MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


class _Probabilities(nn.Module):
    def __init__(self, model: SceneModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.probabilities(images)


def export_onnx(model: SceneModel, path: str | os.PathLike[str]) -> None:
    """`images`, float RGB in [0, 1] as (B, 3, size, size), to `probabilities` (B, C); `classes` is in the metadata."""
    model.require_fitted()
    out, size = files.output(path), sum(weight.nbytes for weight in model.state_dict().values())
    if size > MOST_BYTES:
        raise PatchNetError(f"One ONNX file holds 2 GB, and this model has {size / 1e9:.1f}; use fewer codewords.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise PatchNetError("Export needs the onnx extra: pip install onnx onnxscript.")
    if any(branch.settings.encoding == "dirichlet" for branch in model.encoder.branches.values()):
        raise PatchNetError("ONNX has no gamma functions, so a model with a Dirichlet branch cannot be exported.")
    side = model.encoder.image_size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _Probabilities(model).eval(),
                (torch.zeros(2, 3, side, side, device=model.device),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes={"images": {0: "batch"}},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise PatchNetError(f"This backbone cannot be exported: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(classes=json.dumps(model.classes), image_size=str(side))
    program.model.metadata_props.update(calibrated=json.dumps(model.calibrated), model=model.fingerprint())
    files.write(out, program.model_proto.SerializeToString())
