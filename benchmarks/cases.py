"""The layers that the benchmarks time, and their inputs."""

import torch

from patchnet import VLAD, VSAD, DirichletFisherVector, FisherVector, PatchGrid, PresenceCode

PAPER_GRID = PatchGrid(256, range(64, 193, 16), 10, True)
LAYERS = {
    "VSAD": VSAD,
    "PresenceCode": PresenceCode,
    "FisherVector": FisherVector,
    "VLAD": VLAD,
    "soft VLAD": lambda width, codewords, **options: VLAD(width, codewords, soft=True, **options),
    "DirichletFisherVector": DirichletFisherVector,
}


def layer_inputs(name, bags, patches, codewords, width, device="cpu"):
    descriptors = torch.randn(bags, patches, width, device=device)
    if name in ("VSAD", "PresenceCode"):
        return [descriptors, torch.randn(bags, patches, codewords, device=device).softmax(2)]
    return [descriptors.log_softmax(2) if name.startswith("Dirichlet") else descriptors]
