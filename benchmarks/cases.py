"""The layers that the benchmarks time, and their inputs."""

import torch

from patchnet import VLAD, VSAD, DirichletFisherVector, FisherVector

LAYERS = {
    "VSAD": VSAD,
    "FisherVector": FisherVector,
    "VLAD": VLAD,
    "soft VLAD": lambda width, codewords, **options: VLAD(width, codewords, soft=True, **options),
    "DirichletFisherVector": DirichletFisherVector,
}


def layer_inputs(name, bags, patches, codewords, width, device="cpu"):
    descriptors = torch.randn(bags, patches, width, device=device)
    if name == "VSAD":
        return [descriptors, torch.randn(bags, patches, codewords, device=device).softmax(2)]
    return [descriptors.log_softmax(2) if name.startswith("Dirichlet") else descriptors]
