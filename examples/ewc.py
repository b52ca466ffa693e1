"""Elastic weight consolidation: the curvature of a first task holds its weights while a second is learnt."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

import kfac_family as kf

torch.manual_seed(0)
x, strength = torch.randn(256, 3), 10
first = F.pad(x, (0, 3)), x.argmax(1)
second = torch.cat([x.roll(1, 1), x], dim=1), x.argmax(1)  # the first task's features now mislead


def train(model, task, penalty=lambda model: 0.0):
    opt = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        opt.zero_grad()
        (F.cross_entropy(model(task[0]), task[1]) + penalty(model)).backward()
        opt.step()
    return model


def penalty(model):
    d = parameters_to_vector(model.parameters()) - anchor
    return strength / 2 * d @ (K @ d)


model = train(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)), first)
K = kf.kfac(model, lambda: F.cross_entropy(model(first[0]), first[1]))
anchor = parameters_to_vector(model.parameters()).detach()
learners = {"plain": train(deepcopy(model), second), "consolidated": train(deepcopy(model), second, penalty)}
for name, learner in learners.items():
    old, new = ((learner(x).argmax(1) == y).float().mean() for x, y in (first, second))
    print(f"{name}: accuracy {old:.2f} on the first task, {new:.2f} on the second")
