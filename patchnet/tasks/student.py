"""The loss under which a PatchNet learns a teacher's descriptors, words and class scores, box by box."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from patchnet.backbones import Backbone
from patchnet.errors import PatchNetError
from patchnet.ops import onednn
from patchnet.random_patches import RandomPatches
from patchnet.tasks.lessons import Lesson, Lessons

BOXES = 0.5  # their share of the loss; the whole image has the rest
LABEL = 0.5  # its share of a labelled image's class targets
SOFTENING = 2.0  # the temperature of the words, and of a box's class scores
DESCRIPTOR = 4.0  # the weight of the descriptor's mean squared error


class Student(nn.Module):
    """The student's class scores and its guess at the teacher's descriptor. Its own classifier learns the words.

    A crop goes through the network once, and each of the teacher's boxes that it shows is a window of that map.
    """

    boxes: Tensor
    to_words: Tensor
    to_classes: Tensor

    def __init__(self, width: int, classes: int, descriptor: int) -> None:
        super().__init__()
        self.classes, self.descriptor = nn.Linear(width, classes), nn.Linear(width, descriptor)

    def prepare(self, lessons: Lessons, backbone: Backbone) -> None:
        """Outputs that start at zero send nothing into the network until they have learned something."""
        if backbone.origin.classes != lessons.words:
            backbone.replace_classifier(lessons.words)
        if not backbone.classes:
            raise PatchNetError("This network's classifier cannot read its windows, so it cannot be a student.")
        for weight in (*self.parameters(), *backbone.classifier_weights()):
            nn.init.zeros_(weight)
        for name in ("boxes", "to_words", "to_classes"):
            self.register_buffer(name, getattr(lessons, name), persistent=False)

    def forward(self, backbone: Backbone, crops: Tensor) -> Tensor:
        return self.classes(backbone.run(crops, [backbone.last + 1])[backbone.last + 1])

    def loss(self, backbone: Backbone, patches: RandomPatches, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """The loss, and each image's class scores (B, C)."""
        crops, centres, extents = patches.drawn(lesson.images)
        outputs, count = backbone.run(crops.flatten(0, 1), [backbone.last, backbone.last + 1]), crops.shape[1]
        cells = backbone.poolable(outputs[backbone.last])
        pooling, shown = self._windows(centres.flatten(0, 1), extents.flatten(0, 1), cells.shape[1])
        windows = (pooling.to(cells.dtype) @ cells.flatten(1, 2)).flatten(0, 1)[:, None, None]
        windows = backbone.embed_windows(windows.expand(-1, backbone.bins, backbone.bins, -1))
        # The whole image is one more box, the first.
        own = torch.cat([outputs[backbone.last + 1][:, None], windows.unflatten(0, (len(cells), -1))], dim=1)
        weights = torch.cat([torch.full_like(shown[:, :1], 1 - BOXES), BOXES * shown], dim=1)
        with onednn.linear_layers(own):
            descriptors, scores = self.descriptor(own).float(), self.classes(own).float()
        softening = torch.where(torch.arange(own.shape[1], device=own.device) > 0, SOFTENING, 1)[:, None]
        wanted, words, classes, known = (x.repeat_interleave(count, 0) for x in self._targets(lesson, softening))
        losses = DESCRIPTOR * (descriptors - wanted).square().mean(2)
        losses = losses + _soft_loss(backbone.classify(own).float() / SOFTENING, words)
        losses = losses + known[:, None] * _soft_loss(scores / softening, classes)
        return (weights * losses).sum(1).mean(), scores[:, 0].detach().unflatten(0, (-1, count)).mean(1)

    def _targets(self, lesson: Lesson, softening: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Descriptors, and probabilities of words and of classes, (B, 1 + N, ...); and how far the last count (B)."""
        boxes, labelled = lesson.descriptors.float(), lesson.labels >= 0
        descriptors = torch.cat([boxes.mean(1, keepdim=True), boxes], dim=1)
        scores = lesson.scores[:, None] + (descriptors - descriptors[:, :1]) @ self.to_classes
        labels = LABEL * (lesson.labels[:, None, None] == torch.arange(scores.shape[2], device=boxes.device))
        classes = labels + (1 - labels.sum(2, keepdim=True)) * (scores / softening).softmax(2)
        words = (descriptors @ self.to_words / SOFTENING).softmax(2)
        return descriptors, words, classes, torch.where(labelled, 1, lesson.familiar)

    def _windows(self, centres: Tensor, extents: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """For crops (M, 2): each cell's share of each box (M, N, side²), and each box's weight by how much shows."""
        ends = (self.boxes.unflatten(1, (2, 2)) - centres[:, None, None]) / extents[:, None, None]  # (M, N, 2, xy)
        low, high = (side / 2 * (1 + end[..., None]) for end in ends.aminmax(dim=2))
        edges = torch.arange(side, device=ends.device)
        across, down = ((high.minimum(edges + 1) - low.maximum(edges)).clamp_min(0) / (high - low)).unbind(2)
        shares = (down[..., None] * across[..., None, :]).flatten(2)
        shown = shares.sum(2)
        # A box outside the crop has no weight, but must still give a finite window.
        pooling = (shares + 1e-9) / (shown[..., None] + 1e-9 * side**2)
        return pooling, shown.square() / shown.square().sum(1, keepdim=True).clamp_min(1e-9)


def _soft_loss(logits: Tensor, probabilities: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), probabilities.flatten(0, 1), reduction="none").view(logits.shape[:2])
