"""Fisher encoding and an EM step on the CPU, beside scikit-image, scikit-learn and torchgmm; and a layer's memory.

python -m benchmarks.layers
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from skimage.feature import fisher_vector as skimage_fisher_vector
from sklearn.mixture import GaussianMixture
from torchgmm.bayes.gmm.metrics import CovarianceAggregator, MeanAggregator, PriorAggregator
from torchgmm.bayes.gmm.model import GaussianMixtureModel, GaussianMixtureModelConfig

from benchmarks.cases import LAYERS, layer_inputs
from benchmarks.timing import header, machine, median, row, run
from patchnet.fitting.gaussian import Gaussians, gaussian_step
from patchnet.fitting.points import spread
from patchnet.functional import fisher_vector
from patchnet.ops import product

SHAPES = [(1800, 256, 100), (20_000, 32, 32), (600, 100, 500)]  # N, K, D
BAGS = 10  # in a batch, and in an EM step


def in_scikit_learn(mixture):
    model = GaussianMixture(len(mixture.priors), covariance_type="diag")
    model.weights_, model.means_, stds = (part.numpy() for part in mixture)
    model.covariances_, model.precisions_cholesky_ = stds**2, 1 / stds
    return model


def scikit_learn_step(mixture, points):
    """One round of GaussianMixture.fit's loop, without its checks and its last E-step."""
    model = in_scikit_learn(mixture)
    likelihood, log_posteriors = model._e_step(points)
    model._m_step(points, log_posteriors)
    return likelihood, model


def torchgmm_step(mixture, points):
    """Its LightningModule's training step, without the Trainer."""
    codewords, width = mixture.means.shape
    model = GaussianMixtureModel(GaussianMixtureModelConfig(codewords, width, "diag"))
    model.component_probs, model.means, model.precisions_cholesky = mixture.priors, mixture.means, 1 / mixture.stds
    posteriors = model(points)[0].exp()
    PriorAggregator(codewords).update(posteriors)
    means = MeanAggregator(codewords, width)
    means.update(points, posteriors)
    CovarianceAggregator(codewords, width, "diag", 1e-6).update(points, posteriors, means.compute())


def compare(patches, codewords, width, rate):
    centres = torch.randn(codewords, width) * 3 / width**0.5
    points = centres[torch.randint(codewords, (BAGS * patches,))] + torch.randn(BAGS * patches, width)
    mixture = Gaussians(torch.full((codewords,), 1 / codewords), 0.8 * centres, torch.full_like(centres, 1.1))
    bags, data, model = points.view(BAGS, patches, width), spread(points), in_scikit_learn(mixture)
    work = 8 * patches * codewords * width  # two products with [x, x²]
    for batch in (bags[:1], bags):
        ours = median(lambda batch=batch: fisher_vector(batch, *mixture), 41)
        peer = median(lambda batch=batch: [skimage_fisher_vector(bag, model) for bag in batch.numpy()], 21)
        share = f"{len(batch) * work / ours / rate:.0%}"
        row(f"Fisher vector, B={len(batch)}", patches, codewords, width, 1e3 * ours, 1e3 * peer, "", peer / ours, share)
    ours = median(lambda: gaussian_step(points, mixture, data), 15)
    peer, other = (
        median(lambda: scikit_learn_step(mixture, points.numpy())),
        median(lambda: torchgmm_step(mixture, points), 3),
    )
    share = f"{BAGS * work / ours / rate:.0%}"
    row("EM step", len(points), codewords, width, 1e3 * ours, 1e3 * peer, 1e3 * other, peer / ours, share)
    after = gaussian_step(points, gaussian_step(points, mixture, data)[0], data)[1]
    np.testing.assert_allclose(after, scikit_learn_step(mixture, points.numpy())[1].score(points.numpy()), rtol=1e-4)


def added_memory(name):
    layer, inputs = LAYERS[name](256, 1024), layer_inputs(name, 6, 4096, 1024, 256)
    before = resident("VmRSS")
    layer(*(x.requires_grad_() for x in inputs))[:, ::7].sum().backward()
    print(resident("VmHWM") - before)


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1e9


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    square = torch.randn(2048, 2048)
    rate = 2 * 2048**3 / min(median(lambda: product(square, square)), median(lambda: square.numpy() @ square.numpy()))
    print(f"{machine()}; best float32 product: {rate / 1e9:.0f} GFLOPS")
    header("", "N", "K", "D", "ours, ms", "scikit, ms", "torchgmm, ms", "times scikit's speed", "of the product rate")
    for shape in SHAPES:
        compare(*shape, rate)
    header("layer", "forward, ms", "with backward, ms", "GB added at B=6, N=4,096, K=1,024, D=256")
    for name, make in LAYERS.items():
        layer, inputs = make(100, 256), [x.requires_grad_() for x in layer_inputs(name, 8, 1800, 256, 100)]
        forward = median(torch.no_grad()(lambda layer=layer, inputs=inputs: layer(*inputs)))
        both = median(lambda layer=layer, inputs=inputs: layer(*inputs)[:, ::7].sum().backward())
        row(name, 1e3 * forward, 1e3 * both, float(run(name, module="benchmarks.layers")[2]))


if __name__ == "__main__":
    added_memory(sys.argv[1]) if sys.argv[1:] else main()
