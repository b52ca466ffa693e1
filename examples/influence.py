"""Influence scores with EKFAC: which training examples raise the test loss? Those with a wrong label do."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import kfac_family as kf

torch.manual_seed(0)
x, test_x, damping = torch.randn(200, 4), torch.randn(500, 4), 1e-2
y, test_y = x[:, :3].argmax(1), test_x[:, :3].argmax(1)
y[:10] = (y[:10] + 1) % 3  # the wrong labels
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
opt = kf.KFAC(model, weight_decay=damping)
for _ in range(50):
    opt.step(lambda: F.cross_entropy(model(x), y))


def loss(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def gradient(batch):
    return parameters_to_vector(torch.autograd.grad(loss(batch), model.parameters()))


data = TensorDataset(x, y)
K = kf.ekfac(model, DataLoader(data, batch_size=64), loss=loss)
# Leaving an example out moves the weights by about (K + damping I)^-1 times its share of the gradient.
direction = K.inverse(damping) @ gradient((test_x, test_y))
scores = torch.stack([gradient(example) @ direction for example in DataLoader(data)]) / len(data)
print("leaving out these examples would lower the test loss most:", scores.argsort()[:8].tolist())
