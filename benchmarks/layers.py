"""Fisher encoding and an EM step on the CPU, beside scikit-image, scikit-learn and torchgmm; and a layer's memory.

python -m benchmarks.layers [PHOTOS]

With a folder of photographs, it also times their ResNet-18 descriptors under a mixture fitted to others of them.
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

from benchmarks.cases import LAYERS, PAPER_GRID, layer_inputs
from benchmarks.timing import header, machine, median, row, run
from patchnet import PatchGrid, PatchNet, Projection
from patchnet.fitting.gaussian import Gaussians, fit_gaussian_mixture, gaussian_step
from patchnet.fitting.points import spread
from patchnet.functional import fisher_vector
from patchnet.images import find_images, read_image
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


def overlapping(patches, codewords, width):
    """Every codeword has a share in every point, which is our slowest case."""
    centres = torch.randn(codewords, width) * 3 / width**0.5
    points = centres[torch.randint(codewords, (BAGS * patches,))] + torch.randn(BAGS * patches, width)
    mixture = Gaussians(torch.full((codewords,), 1 / codewords), 0.8 * centres, torch.full_like(centres, 1.1))
    return points.view(BAGS, patches, width), mixture


@torch.no_grad()
def photographed(folder):
    paths, network = list(find_images(Path(folder))), PatchNet()
    images = torch.stack([read_image(paths[row], 256) for row in torch.randperm(len(paths))[:300]])
    sample = network(images[BAGS:], PatchGrid(256, (96, 128, 192), 6, False)).descriptors
    project = Projection(sample.shape[2], 100).fit(sample)
    return project(network(images[:BAGS], PAPER_GRID).descriptors), fit_gaussian_mixture(project(sample), 256)[0]


def compare(bags, mixture, rate):
    (_, patches, width), codewords, points = bags.shape, len(mixture.priors), bags.flatten(0, 1)
    data, model = spread(points), in_scikit_learn(mixture)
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
    likelihood = scikit_learn_step(mixture, points.numpy())[0]
    np.testing.assert_allclose(gaussian_step(points, mixture, data)[1], likelihood, rtol=1e-4)


def check_equal_likelihood(bags, mixture):
    """After a step. On few photographs some components hold single points, and the libraries' floors would differ."""
    points, data = bags.flatten(0, 1), spread(bags)
    after = gaussian_step(points, gaussian_step(points, mixture, data)[0], data)[1]
    np.testing.assert_allclose(after, scikit_learn_step(mixture, points.numpy())[1].score(points.numpy()), rtol=1e-4)


def added_memory(name):
    layer, inputs = LAYERS[name](256, 1024), layer_inputs(name, 6, 4096, 1024, 256)
    before = resident("VmRSS")
    layer(*(x.requires_grad_() for x in inputs))[:, ::7].sum().backward()
    print(resident("VmHWM") - before)


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1e9


def main(folder=None):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    square = torch.randn(2048, 2048)
    rate = 2 * 2048**3 / min(median(lambda: product(square, square)), median(lambda: square.numpy() @ square.numpy()))
    print(f"{machine()}; best float32 product: {rate / 1e9:.0f} GFLOPS")
    header("", "N", "K", "D", "ours, ms", "scikit, ms", "torchgmm, ms", "times scikit's speed", "of the product rate")
    for shape in SHAPES:
        compare(*(case := overlapping(*shape)), rate)
        check_equal_likelihood(*case)
    if folder:
        compare(*photographed(folder), rate)
    header("layer", "forward, ms", "with backward, ms", "GB added at B=6, N=4,096, K=1,024, D=256")
    for name, make in LAYERS.items():
        layer, inputs = make(100, 256), [x.requires_grad_() for x in layer_inputs(name, 8, 1800, 256, 100)]
        forward = median(torch.no_grad()(lambda layer=layer, inputs=inputs: layer(*inputs)))
        both = median(lambda layer=layer, inputs=inputs: layer(*inputs)[:, ::7].sum().backward())
        row(name, 1e3 * forward, 1e3 * both, float(run(name, module="benchmarks.layers")[2]))


if __name__ == "__main__":
    (added_memory if LAYERS.keys() & sys.argv else main)(*sys.argv[1:])
