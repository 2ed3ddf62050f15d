"""The encodings as the papers write them, with every N x K x D residual, for float64."""

import torch
from torch.distributions import Dirichlet, Normal


def error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())


def vsad(x, p, priors, means, stds):
    z = (x[:, :, None] - means) / stds
    return (
        torch.stack([(p[..., None] * z).sum(1), (p[..., None] * (z**2 - 1)).sum(1)], 2) / priors.sqrt()[:, None, None]
    )


def presence(x, q, mean):
    return ((q[..., None] * (x[:, :, None] - mean)).sum(1) / (q.sum(1)[..., None] + 0.3).sqrt())[:, :, None]


def fisher_vector(x, priors, means, stds):
    posteriors = (Normal(means, stds).log_prob(x[:, :, None]).sum(3) + priors.log()).softmax(2)
    return vsad(x, posteriors, priors, means, stds) / x.shape[1] * x.new_tensor([1, 0.5**0.5])[:, None]


def vlad(x, centres, sharpness=None):
    residuals = x[:, :, None] - centres
    distances = residuals.square().sum(3)
    hard = torch.nn.functional.one_hot(distances.argmin(2), len(centres))
    return ((hard if sharpness is None else (-sharpness * distances).softmax(2))[..., None] * residuals).sum(1)[
        :, :, None
    ]


def dirichlet_scores(logs, priors, alphas):
    def likelihood(bag):
        own = alphas.clone().requires_grad_()
        joint = Dirichlet(own, validate_args=False).log_prob(bag.exp()[:, None]) + priors.log()
        return torch.autograd.grad(joint.logsumexp(1).mean(), own)[0]

    return torch.stack([likelihood(bag) for bag in logs])[:, :, None]


def dirichlet_fisher_vector(logs, priors, alphas):
    information = torch.diag_embed(alphas.polygamma(1)) - alphas.sum(1).polygamma(1)[:, None, None]
    values, vectors = torch.linalg.eigh(priors[:, None, None] * information)
    return dirichlet_scores(logs, priors, alphas) @ (vectors * values.rsqrt()[:, None]) @ vectors.mT


def problem(bags=2, patches=50, codewords=5, width=7, offset=0.0):
    """Descriptors, probabilities, priors, means and deviations, in float32."""
    return (
        torch.randn(bags, patches, width) + offset,
        torch.randn(bags, patches, codewords).softmax(2),
        torch.randn(codewords).softmax(0),
        0.5 * torch.randn(codewords, width) + offset,
        0.7 + 0.6 * torch.rand(codewords, width),
    )
