"""Generated data sets. They have seeds of their own, so every run of a problem sees the same examples."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def _uniform(random: np.random.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.from_numpy(random.uniform(low, high, shape)).float()


def curves(count: int) -> Tensor:
    """Images (count, 784) of a natural cubic spline through three random points, left to right."""
    random = np.random.default_rng(0)
    # Sorted draws from [2, 22] plus (0, 2, 4): inside [2, 26], and each at least 2 beyond the last.
    x = _uniform(random, 2, 22, count, 3).sort().values + torch.tensor([0, 2, 4])
    y = _uniform(random, 2, 26, count, 3)
    # With knots at t = -1, 0, 1 the spline is linear in the three points, with these weights.
    t = torch.linspace(-1, 1, 65)
    bend = (3 * t**2 - t.abs() ** 3) / 4
    weights = torch.stack([bend - t / 2, 1 - 2 * bend, bend + t / 2])
    return torch.cat([_ink(points @ weights) for points in torch.stack([x, y], dim=1).split(250)])


def _ink(paths: Tensor) -> Tensor:
    """Draw polylines (n, 2, points) with a pen whose ink thins out over 1.2 pixels on either side."""
    middles = (paths[..., 1:] + paths[..., :-1]) / 2
    lengths = torch.hypot(*paths.diff().unbind(1))
    pen = (middles[..., None] - (torch.arange(28) + 0.5)).abs_().neg_().add_(1.2).relu_()
    across, down = pen.unbind(1)
    return ((down * lengths[..., None]).mT @ across).clamp_(max=1).flatten(1)


def faces(portraits: Tensor, copies: int) -> Tensor:
    """Rotated, enlarged 25 x 25 crops of each portrait in turn: centred pixels of mean variance 1."""
    random = np.random.default_rng(0)
    angle = _uniform(random, -np.pi / 2, np.pi / 2, len(portraits), copies)
    scale = _uniform(random, 1.4, 1.8, len(portraits), copies)
    cos, sin, zero = angle.cos() / scale, angle.sin() / scale, torch.zeros_like(angle)
    transforms = torch.stack([cos, -sin, zero, sin, cos, zero], dim=-1).unflatten(-1, (2, 3))
    crops = torch.empty(len(portraits), copies, 625)
    for crop, portrait, transform in zip(crops, portraits, transforms, strict=True):
        grid = F.affine_grid(transform, [copies, 1, 25, 25], align_corners=False)
        source = portrait.contiguous().expand(copies, 1, -1, -1)
        crop.copy_(F.grid_sample(source, grid, padding_mode="border", align_corners=False).flatten(1))
    images = crops.flatten(0, 1)
    images -= images.mean(0)
    return images.div_(images.std())


def adding(count: int, length: int) -> tuple[Tensor, Tensor]:
    """Sequences (count, length, 2) of a value and a mark, and the sums (count, 1) of the marked values.

    One mark falls in each half of the sequence.
    """
    random = np.random.default_rng(0)
    values = _uniform(random, 0, 1, count, length)
    places = random.integers([0, length // 2], [length // 2, length], (count, 2))
    marks = torch.zeros_like(values).scatter_(1, torch.from_numpy(places), 1.0)
    return torch.stack([values, marks], dim=-1), (values * marks).sum(1, keepdim=True)


def arm(count: int, links: int, noise: float) -> tuple[Tensor, Tensor]:
    """Joint angles (count, links) of a flat arm of length 1, and its tip (count, 2), measured with noise."""
    random = np.random.default_rng(0)
    angles = _uniform(random, -np.pi / 2, np.pi / 2, count, links)
    headings = angles.cumsum(1)
    tips = torch.stack([headings.cos().mean(1), headings.sin().mean(1)], dim=1)
    return angles, tips + torch.from_numpy(random.normal(0, noise, (count, 2))).float()


def lorenz(count: int, length: int) -> Tensor:
    """Paths (count, 3, length) on the Lorenz attractor, 0.04 apart in time, as (x, y, z - 25) / 8."""

    def velocity(state: Tensor) -> Tensor:
        x, y, z = state
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    centre, dt = torch.tensor([[0.0], [0.0], [25.0]], dtype=torch.float64), 0.01
    state, path = centre + _uniform(np.random.default_rng(0), -10, 10, 3, count), []
    for sample in range(-100, length):  # the first hundred bring it onto the attractor
        for _ in range(4):
            state = state + dt * velocity(state + dt / 2 * velocity(state))
        if sample >= 0:
            path.append(((state - centre) / 8).float().T)
    return torch.stack(path, dim=2)


def clicks(count: int, users: int, items: int) -> tuple[Tensor, Tensor]:
    """Pairs (count, 2) of a user and an item, each drawn by Zipf's law, and whether there was a click (count, 1)."""
    random = np.random.default_rng(0)
    ids, tastes, logits = [], [], np.full(count, -1.0)
    for size in (users, items):
        popularity = 1 / np.arange(1, size + 1)
        ids.append(random.choice(size, count, p=popularity / popularity.sum()))
        tastes.append(random.normal(size=(size, 8))[ids[-1]])
        logits += random.normal(0, 0.5, size)[ids[-1]]
    logits += (tastes[0] * tastes[1]).sum(1) / 2
    clicked = logits + random.logistic(size=count) > 0
    return torch.from_numpy(np.stack(ids, axis=1)), torch.from_numpy(clicked).float()[:, None]


def table(count: int, rate: float) -> tuple[Tensor, Tensor]:
    """Standardised rows (count, 30), and a label (count, 1) that is 1 for this share of them.

    All come from 16 hidden causes, so the columns are correlated: ten are normal, ten log-normal and ten rare flags.
    """
    random = np.random.default_rng(0)
    causes = random.normal(size=(count, 16))
    plain, amounts, flags = np.split(causes @ random.normal(0, 0.25, (16, 30)), 3, axis=1)
    rows = np.concatenate([plain, np.exp(amounts), flags > 1.5], axis=1)
    risk = np.maximum(causes @ random.normal(0, 0.25, (16, 8)), 0) @ random.normal(size=8)
    risk = 3 * risk / risk.std() + random.logistic(size=count)
    labels = risk > np.quantile(risk, 1 - rate)
    return torch.from_numpy((rows - rows.mean(0)) / rows.std(0)).float(), torch.from_numpy(labels).float()[:, None]
