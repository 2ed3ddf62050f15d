"""Closed-form and iterative fits: tensors in, tensors out, on the tensors' own device."""

from patchnet.fitting.codebook import select_codewords, semantic_codebook
from patchnet.fitting.dirichlet import fit_dirichlet_mixture
from patchnet.fitting.gaussian import fit_gaussian_mixture
from patchnet.fitting.kmeans import fit_kmeans
from patchnet.fitting.pca import fit_pca

__all__ = [
    "fit_dirichlet_mixture",
    "fit_gaussian_mixture",
    "fit_kmeans",
    "fit_pca",
    "select_codewords",
    "semantic_codebook",
]
