import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from patchnet import FisherVector, PatchNetError
from patchnet.fitting import (
    fit_dirichlet_mixture,
    fit_gaussian_mixture,
    fit_kmeans,
    fit_pca,
    select_codewords,
    semantic_codebook,
)
from patchnet.settings import Branch

CENTRES = 6 * torch.eye(4, 5)


def blobs(count=800):
    return CENTRES[torch.arange(count) % 4] + torch.randn(count, 5)


def test_kmeans_finds_the_centres_however_the_points_are_batched():
    points = blobs()
    centres = fit_kmeans(points, 4)
    assert torch.cdist(CENTRES, centres).amin(1).max() < 0.4
    torch.testing.assert_close(fit_kmeans(list(points.split(77)), 4), centres)


def test_gaussian_em_reaches_scikit_learns_likelihood():
    points = blobs() + 40
    reference = GaussianMixture(4, covariance_type="diag", random_state=0).fit(points.double().numpy())
    assert fit_gaussian_mixture(points, 4)[1][-1] == pytest.approx(reference.lower_bound_, abs=5e-3)


@pytest.mark.parametrize("fit", [fit_gaussian_mixture, fit_dirichlet_mixture])
def test_likelihood_never_falls(fit):
    _, history = fit(blobs().double().log_softmax(1), 9, iterations=25, tolerance=-1)
    assert len(history) == 25
    assert history == sorted(history) and history[-1] > history[0]


def test_dirichlet_em_recovers_its_parameters():
    alphas = torch.tensor([[8.0, 1, 2], [1, 9, 3]])
    found, _ = fit_dirichlet_mixture(torch.distributions.Dirichlet(alphas).sample((3000,)).log(), 2)
    torch.testing.assert_close(found.alphas[found.alphas[:, 1].argsort()], alphas, rtol=0.15, atol=0)


@pytest.mark.parametrize("fit", [fit_gaussian_mixture, fit_dirichlet_mixture])
@pytest.mark.parametrize("distinct", [1, 3, 60])
def test_repeated_points_and_constant_columns_give_finite_mixtures(fit, distinct):
    points = torch.randn(distinct, 4).log_softmax(1).repeat(60 // distinct, 1)
    points = torch.cat([points, torch.full((60, 1), -30.0)], 1)
    mixture, history = fit(points, 8)
    assert all(part.isfinite().all() for part in (*mixture, torch.tensor(history)))


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (torch.randn(3, 2), "3 descriptors"),
        (torch.full((9, 2), torch.nan), "NaN"),
        (iter([torch.ones(9, 2)]), "several"),
    ],
)
def test_bad_points_are_refused(points, message):
    with pytest.raises(PatchNetError, match=message):
        fit_gaussian_mixture(points, 4)


def test_streamed_pca_matches_scikit_learn():
    points = torch.randn(500, 6) * torch.arange(6.0, 0, -1) + 100
    _, directions, variances = fit_pca(list(points.split(64)), 3)
    reference = PCA(3).fit(points.double().numpy())
    torch.testing.assert_close(directions.T.double(), torch.from_numpy(reference.components_), atol=1e-3, rtol=0)
    assert (variances * 500 / 499).tolist() == pytest.approx(reference.explained_variance_, rel=1e-4)


def test_semantic_codebook_is_the_weighted_mean_and_deviation():
    x, p = torch.randn(300, 4) + 40, torch.randn(300, 6).softmax(1)[:, :3]
    priors, means, stds = semantic_codebook(x, p)
    shares = (p / p.sum(0)).double()
    expected = shares.T @ x.double()
    torch.testing.assert_close(priors, p.mean(0))
    torch.testing.assert_close(means, expected.float())
    torch.testing.assert_close(stds, (shares[..., None] * (x[:, None] - expected) ** 2).sum(0).sqrt().float())


def test_selection_keeps_objects_that_are_frequent_and_top_in_some_class():
    # Object 0 is frequent but never first; object 5 is first in a class but not among the 2K most frequent.
    responses = torch.tensor([[8.0, 9, 0, 3, 2, 0], [8, 0, 9, 3, 2, 0], [0.5, 0, 0, 0, 0, 1]])
    assert select_codewords(responses, 2).tolist() == [1, 2]


def test_a_mixture_fitted_to_few_images_leaves_them_a_code_like_a_new_images():
    bags = 3 * torch.randn(24, 1, 8) + torch.randn(24, 50, 8)  # each image is a cluster of its own
    ratios = []
    for adapt in (False, True):
        (layer := FisherVector(8, 12, order=1)).fit_in_branch(Branch("fisher", adapt=adapt), [bags[:12]], None, 0)
        own, new = layer.encode(bags).flatten(1).norm(dim=1).view(2, 12).median(1).values.tolist()
        ratios.append(own / new)
    assert ratios[0] < 0.05 and 0.5 < ratios[1] < 2
