"""The unit of the races: a run whose steps are the forward and backward pass alone."""

import torch


class GradientOnly(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        pass
