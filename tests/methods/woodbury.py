import torch

import kfac_family as kf


class Woodbury(kf.Solver):
    """(W'W + lambda I)^-1 in the space of the outputs."""

    needs = kf.Need.CURVATURE
    transient = ("jacobian",)

    def solve(self, step):
        self.jacobian = jacobian = step.jacobian()
        w, g = jacobian.whitened, jacobian.flatten(step.signal)
        inner = w @ w.T + step.damping * torch.eye(len(w)).to(w)
        return jacobian.unflatten((g - w.T @ torch.linalg.solve(inner, w @ g)) / step.damping)


def woodbury(model, **common):
    return kf.SecondOrder(model, None, lr=1.0, damping=0.1, solver=Woodbury(), **common)
