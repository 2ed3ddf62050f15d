"""What users would pick instead, written on timm, open_clip and scikit-learn alone.

    python -m benchmarks.peers siglip|dinov2 DATA OUT.json
    python -m benchmarks.peers finetune DATA OUT.json --seconds 700

DATA holds train/ and test/ class folders. The result has the seconds from folder to result, and each prediction.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import open_clip
import timm
import torch
from sklearn.linear_model import RidgeClassifierCV
from sklearn.preprocessing import normalize
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def folder(root, side=224, augment=False, statistics=IMAGENET):
    squash = transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC)
    crop = [transforms.RandomResizedCrop(side, scale=(0.35, 1)), transforms.RandomHorizontalFlip()]
    last = [transforms.ToTensor(), transforms.Normalize(*statistics)]
    return ImageFolder(root, transforms.Compose([*(crop if augment else [squash]), *last]))


@torch.no_grad()
def apply(function, dataset):
    batches = torch.utils.data.DataLoader(dataset, batch_size=8)
    return torch.cat([function(images.contiguous(memory_format=torch.channels_last)) for images, _ in batches])


def ridge_probe(train, labels, test):
    """Ridge on unit-length features, its strength chosen by leave-one-out error."""
    return RidgeClassifierCV(np.logspace(-3, 2, 21)).fit(normalize(train), labels).predict(normalize(test))


def class_and_mean(tokens):
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)


def probe(root, peer):
    """The stock way: float32, and the network's own preprocessing."""
    if peer == "siglip":
        network = open_clip.create_model("ViT-B-16-SigLIP2", "webli").visual.eval()
        embed, statistics = network, ([0.5] * 3, [0.5] * 3)
    else:
        network = timm.create_model(DINOV2, pretrained=True, img_size=224).eval()
        embed, statistics = lambda images: class_and_mean(network.forward_features(images)), IMAGENET
    train, test = (folder(root / split, statistics=statistics) for split in ("train", "test"))
    return ridge_probe(apply(embed, train).numpy(), train.targets, apply(embed, test).numpy()), {}


def finetune(root, seconds, side=224):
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
            logits = network(images.contiguous(memory_format=torch.channels_last))
            nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            optimiser.step()
            seen += len(images)
    predictions = apply(network.eval(), folder(root / "test", side)).argmax(1).numpy()
    return predictions, {"training_seconds": seconds, "epochs": seen / len(train)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["siglip", "dinov2", "finetune"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of training, for the fine-tune")
    parser.add_argument("--side", type=int, default=224, help="of the fine-tune's images")
    args = parser.parse_args()
    start = time.perf_counter()
    is_probe = args.peer != "finetune"
    predictions, extra = probe(args.data, args.peer) if is_probe else finetune(args.data, args.seconds, args.side)
    accuracy = float((predictions == np.array(folder(args.data / "test").targets)).mean())
    result = {"accuracy": accuracy, "seconds": time.perf_counter() - start, **extra}
    print(json.dumps(result))
    args.out.write_text(json.dumps({**result, "predictions": predictions.tolist()}))


if __name__ == "__main__":
    main()
