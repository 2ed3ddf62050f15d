"""The semantic FV paper's table, built by us and with scikit-learn and scikit-image, from the same cached features.

    python -m benchmarks.baselines DATA [IMAGES_A_CLASS [PRECISION]]

Both sides fit PCA and mixtures to as many patches, and stop EM by the same rule. The libraries have no Dirichlet
mixture, so their table is one row shorter.
"""

import sys
import time
import warnings

import numpy as np
import torch
from skimage.feature import fisher_vector
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from benchmarks.timing import header, machine, planned, row
from datamodules import DensePatchDataModule
from patchnet import SceneClassifier
from patchnet.callbacks import Baselines
from patchnet.cli import keep_freed_memory
from patchnet.features.stream import FeatureStream
from patchnet.fitting.gaussian import TOLERANCE
from patchnet.tasks.closed_form import SAMPLE_PATCHES


def with_libraries(branch, train, labels, test):
    """Bags (images, patches, D) to predictions."""
    settings = branch.settings
    if settings.encoding == "average":
        codes = [bags.mean(1) for bags in (train, test)]
    else:
        points, count = train.reshape(-1, train.shape[2]), settings.codewords
        sample = points[np.random.default_rng(0).permutation(len(points))[:SAMPLE_PATCHES]]
        pca = PCA(settings.width, svd_solver="covariance_eigh").fit(sample)
        scale = np.sqrt(pca.explained_variance_.mean())  # or the variance floor would swamp small probabilities
        sample, size = pca.transform(sample) / scale, count * settings.width
        if settings.encoding == "vlad":
            means = KMeans(count, n_init=1, max_iter=25, tol=1e-3, random_state=0).fit(sample)

            def encode(bag):
                nearest = means.predict(bag)
                return np.eye(count, dtype=bag.dtype)[nearest].T @ (bag - means.cluster_centers_[nearest])

        else:
            options = {"tol": TOLERANCE * settings.width, "max_iter": 50, "reg_covar": 1e-4, "random_state": 0}
            mixture = GaussianMixture(count, covariance_type="diag", **options).fit(sample)

            def encode(bag):
                return fisher_vector(bag, mixture)[count : count + size]

        codes = [np.stack([encode(pca.transform(bag) / scale).ravel() for bag in bags]) for bags in (train, test)]
    known, unknown = (normalize(np.sign(code) * np.sqrt(np.abs(code))) for code in codes)
    return LinearSVC(C=1).fit(known, labels).predict(unknown)


def main(root, per_class=40, precision="32"):
    warnings.simplefilter("ignore")
    keep_freed_memory()
    model, baselines = SceneClassifier.from_recipe("semantic-fv"), Baselines("semantic-fv-table")
    counts = {"per_class": int(per_class), "test_per_class": 60}
    data, runtime = planned(model, DensePatchDataModule(root, **counts, val_fraction=0), precision=precision)
    train, test = data.plan.training.fitted, data.plan.scored
    comparison = baselines.comparison(model)
    encoder = comparison.encoder(baselines.names)
    stream = FeatureStream(encoder, data.source, model.cache, runtime)

    def descriptors(branch, rows):
        found = [(at, branch.descriptors(encoder.compute(x, branch.sources))) for at, x in stream.batches(rows, "read")]
        return torch.cat([bags for _, bags in found]).numpy()[np.concatenate([at for at, _ in found]).argsort()]

    for _ in stream.batches(torch.cat([train, test]), "features"):
        pass
    start = time.perf_counter()
    ours = comparison.run(baselines.names, runtime, data, test)
    our_seconds, their_seconds = time.perf_counter() - start, 0.0
    print(machine())
    header("", "ours, %", "libraries, %", "ours, s", "libraries, s")
    for name in baselines.names:
        branch = encoder.branches[repr(*comparison.branches(name))]
        accuracy = f"{100 * ours[name].scored.figures()['accuracy']:.1f}"
        if branch.settings.encoding == "dirichlet":
            row(name, accuracy, "", ours[name].seconds, "")
            continue
        with torch.no_grad():
            known, unknown = descriptors(branch, train), descriptors(branch, test)
        start, labels = time.perf_counter(), data.plan.labels.numpy()
        right = with_libraries(branch, known, labels[train], unknown) == labels[test]
        their_seconds += (seconds := time.perf_counter() - start)
        row(name, accuracy, f"{100 * right.mean():.1f}", ours[name].seconds, seconds)
    row("all; ours with reading the cache", "", "", our_seconds, their_seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
