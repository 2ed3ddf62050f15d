"""The vector of semantically aggregated descriptors."""

from typing import Literal, Self

import torch
from torch import Tensor

from patchnet import functional
from patchnet.errors import PatchNetError
from patchnet.fitting.codebook import random_codewords, select_codewords, semantic_codebook
from patchnet.nn.aggregation import Aggregation, GaussianCodebook, as_bags
from patchnet.ops import Backend, Order, working
from patchnet.settings import Branch


class VSAD(Aggregation):
    """Descriptors (B, N, D), aggregated under class probabilities (B, N, S); see `functional.vsad`.

    The K codewords are the classes in `selected`. Their probabilities are not renormalised.
    """

    takes_logits = True

    def __init__(
        self,
        width: int,
        codewords: int = 256,
        *,
        order: Order = 2,
        root: bool = True,
        per_codeword: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(width, codewords, order, root, per_codeword, backend)
        self.codebook = GaussianCodebook(width, codewords)
        self.register_buffer("selected", torch.arange(codewords))

    def encode(self, descriptors: Tensor, probabilities: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        self.check_assignments(descriptors, probabilities)
        book, chosen = self.codebook, probabilities.index_select(-1, self.selected)
        return functional.vsad(
            descriptors, chosen, book.priors, book.means, book.stds, mask, order=self.order, backend=self.backend
        )

    def forward(self, descriptors: Tensor, probabilities: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._code(descriptors, probabilities, mask)

    @torch.no_grad()
    def fit(  # type: ignore[override]
        self,
        descriptors: Tensor,
        probabilities: Tensor,
        labels: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        selection: Literal["discriminative", "random"] = "discriminative",
        seed: int = 0,
    ) -> Self:
        """Select K of the S classes by the bags' scene `labels` (B), or else by frequency, and fit their codebook."""
        descriptors, probabilities, mask = as_bags(self.width, descriptors, probabilities, mask)
        self.check_assignments(descriptors, probabilities)
        if labels is not None and labels.shape != descriptors.shape[:1]:
            raise PatchNetError(f"labels must hold one class for each of the {len(descriptors)} bags.")
        points = self._points(descriptors, mask)
        assert isinstance(points, Tensor)
        kept = probabilities if mask is None else torch.where(mask.bool()[..., None], probabilities, 0)
        per_bag = kept.reshape(len(kept), -1, kept.shape[-1]).sum(1, dtype=torch.float32).cpu()
        scenes = torch.zeros(len(kept), dtype=torch.long) if labels is None else labels.cpu().long()
        if not per_bag.sum() > 0:
            raise PatchNetError("There is no probability to fit; apply a softmax to the logits, and check the mask.")
        if selection == "random":
            selected = random_codewords(kept.shape[-1], self.codewords, seed)
        else:
            responses = per_bag.new_zeros(int(scenes.max()) + 1, kept.shape[-1]).index_add_(0, scenes, per_bag)
            selected = select_codewords(responses, self.codewords)
        chosen = probabilities.index_select(-1, selected.to(kept.device))
        chosen = chosen.reshape(-1, self.codewords) if mask is None else chosen[mask.bool()]
        self.codebook.assign(semantic_codebook(points.reshape(-1, self.width), chosen))
        self.selected.copy_(selected)
        return self

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1, dtype=working(logits))

    def fit_in_branch(self, settings: Branch, inputs: list[Tensor], labels: Tensor, seed: int) -> None:
        self.fit(inputs[0], inputs[1], labels, selection=settings.selection, seed=seed)
