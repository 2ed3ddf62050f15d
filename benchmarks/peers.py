"""What users would pick instead, written on timm and scikit-learn alone.

    python -m benchmarks.peers probe DATA OUT.json
    python -m benchmarks.peers finetune DATA OUT.json --seconds 700

DATA holds train/ and test/ class folders. The result has the seconds from folder to result, and each prediction.
"""

import argparse
import json
import math
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import RidgeClassifierCV
from sklearn.preprocessing import normalize
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
TO_TENSOR = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


def folder(root, side=224, augment=False):
    squash = transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC)
    crop = [transforms.RandomResizedCrop(side, scale=(0.35, 1)), transforms.RandomHorizontalFlip()]
    return ImageFolder(root, transforms.Compose([*(crop if augment else [squash]), *TO_TENSOR]))


@torch.no_grad()
def apply(function, dataset):
    batches = torch.utils.data.DataLoader(dataset, batch_size=8)
    return torch.cat([function(images.contiguous(memory_format=torch.channels_last)) for images, _ in batches])


def ridge_probe(train, labels, test):
    """Ridge on unit-length features, its strength chosen by leave-one-out error."""
    return RidgeClassifierCV(np.logspace(-3, 2, 21)).fit(normalize(train), labels).predict(normalize(test))


def class_and_mean(tokens):
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)


def probe(root):
    network = timm.create_model(DINOV2, pretrained=True, img_size=224).eval()
    train, test = folder(root / "train"), folder(root / "test")
    features = [apply(lambda x: class_and_mean(network.forward_features(x)), split).numpy() for split in (train, test)]
    return ridge_probe(features[0], train.targets, features[1]), {}


class AttentionPool(nn.Module):
    """Learned queries, one per head, pool the tokens; a linear layer reads that beside the class token."""

    def __init__(self, width, classes, heads=6):
        super().__init__()
        self.queries, self.linear = nn.Linear(width, heads, bias=False), nn.Linear(2 * width, classes)
        for weight in (self.queries.weight, self.linear.weight):
            nn.init.zeros_(weight)

    def forward(self, tokens):
        pooled = self.queries(tokens).softmax(1).mT @ tokens  # (B, heads, D); each head keeps its own slice
        own = pooled.unflatten(2, (pooled.shape[1], -1)).diagonal(dim1=1, dim2=2).flatten(1)
        return self.linear(torch.cat([tokens[:, 0], own], dim=1))


def attention_probe(train, labels, test, epochs=10):
    """Its learning rate is chosen on a fifth of the training images; it is then trained on all of them."""

    def trained(rows, rate):
        torch.manual_seed(0)
        model = AttentionPool(train.shape[-1], int(labels.max()) + 1)
        batches = [batch for _ in range(epochs) for batch in rows[torch.randperm(len(rows))].split(32)]
        optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
        for batch in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(train[batch].float()), labels[batch]).backward()
            optimiser.step()
            schedule.step()
        return lambda tokens: torch.cat([model(part.float()).detach() for part in tokens.split(64)])

    rows = labels.argsort(stable=True)
    held, rest = rows[::5], rows[torch.arange(len(rows)) % 5 > 0]
    losses = {
        r: nn.functional.cross_entropy(trained(rest, r)(train[held]), labels[held]) for r in (1e-4, 3e-4, 1e-3, 3e-3)
    }
    return trained(rows, min(losses, key=losses.get))(test).argmax(1).numpy()


def finetune(root, seconds, side=224, autocast=nullcontext):
    """All of ResNet-18, with AdamW, random crops and a cosine schedule that ends after `seconds` of training."""
    torch.manual_seed(0)
    train = folder(root / "train", side, augment=True)
    network = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(train.classes))
    network.to(memory_format=torch.channels_last)
    head = list(network.fc.parameters())
    body = [weight for name, weight in network.named_parameters() if not name.startswith("fc.")]
    optimiser = torch.optim.AdamW([{"params": body, "peak": 2e-4}, {"params": head, "peak": 2e-3}], weight_decay=0.05)
    loader = torch.utils.data.DataLoader(train, batch_size=32, shuffle=True, drop_last=True)
    start, seen, done = time.perf_counter(), 0, 0.0
    while done < 1:
        for images, labels in loader:
            done = (time.perf_counter() - start) / seconds
            if done >= 1:
                break
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * min(done / 0.05 + 0.05, 1) * (1 + math.cos(math.pi * done)) / 2
            optimiser.zero_grad()
            with autocast():
                logits = network(images.contiguous(memory_format=torch.channels_last)).float()
            nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            optimiser.step()
            seen += len(images)
    with autocast():
        predictions = apply(network.eval(), folder(root / "test", side)).argmax(1).numpy()
    return predictions, {"training_seconds": seconds, "epochs": seen / len(train)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["probe", "finetune"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of training, for the fine-tune")
    parser.add_argument("--side", type=int, default=224, help="of the fine-tune's images")
    args = parser.parse_args()
    start = time.perf_counter()
    predictions, extra = probe(args.data) if args.peer == "probe" else finetune(args.data, args.seconds, args.side)
    accuracy = float((predictions == np.array(folder(args.data / "test").targets)).mean())
    result = {"accuracy": accuracy, "seconds": time.perf_counter() - start, **extra}
    print(json.dumps(result))
    args.out.write_text(json.dumps({**result, "predictions": predictions.tolist()}))


if __name__ == "__main__":
    main()
