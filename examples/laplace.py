"""A Laplace approximation for regression: the marginal likelihood picks the prior, and predictions get variances.

K-FAC ignores how the layers stand in for each other, so far from the data its variances are too small.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import kfac_family as kf

torch.manual_seed(0)
x, noise = torch.linspace(-2, 2, 100)[:, None], 0.1
y = x.sin() + noise * torch.randn_like(x)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
opt = kf.KFAC(model, weight_decay=1e-4)
for _ in range(50):
    opt.step(lambda: F.mse_loss(model(x), y))

loader = DataLoader(TensorDataset(x, y), batch_size=32)
K = kf.kfac(model, loader, loss=lambda batch: F.mse_loss(model(batch[0]), batch[1]))
H = len(x) / (2 * noise**2) * K  # from the mean squared error to the negative log-likelihood
weights = parameters_to_vector(model.parameters()).detach()
log_likelihood = torch.distributions.Normal(model(x).detach(), noise).log_prob(y).sum()


def log_evidence(precision):
    """log p(y) under the prior N(0, I / precision), with the weights held where they are."""
    return log_likelihood - (precision * weights @ weights + H.logdet(precision) - len(weights) * precision.log()) / 2


precision = max(torch.logspace(-2, 2, 21), key=log_evidence)
print(f"prior precision {precision:.2f}, log marginal likelihood {log_evidence(precision):.1f}")

new = torch.tensor([[0.0], [2.0], [6.0]])
J = torch.stack([parameters_to_vector(torch.autograd.grad(model(each), model.parameters())) for each in new])
variances = (J.T * (H.inverse(precision) @ J.T)).sum(0) + noise**2
for point, mean, variance in zip(new[:, 0], model(new)[:, 0].detach(), variances, strict=True):
    print(f"y({point:.0f}) = {mean:.2f} +- {variance.sqrt():.2f}")
