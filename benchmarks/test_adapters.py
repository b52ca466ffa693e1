"""What measuring each kind of layer costs: a K-FAC step that collects statistics, in gradient times."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf

# For a width w: the layer, and the shape of one example.
LAYERS = {
    "linear": lambda w: (nn.Linear(4 * w, 4 * w), (16, 4 * w)),
    "conv1d": lambda w: (nn.Conv1d(w, w, 3), (w, 64)),
    "conv2d": lambda w: (nn.Conv2d(w, w, 3), (w, 12, 12)),
    "conv3d": lambda w: (nn.Conv3d(w // 2, w // 2, 3), (w // 2, 6, 6, 6)),
    "transposed": lambda w: (nn.ConvTranspose2d(w, w, 4, 2), (w, 6, 6)),
    "depthwise": lambda w: (nn.Conv2d(w, w, 3, groups=w), (w, 16, 16)),
    "rnn": lambda w: (nn.RNN(w, 2 * w, batch_first=True), (16, w)),
    "gru": lambda w: (nn.GRU(w, 2 * w, batch_first=True), (16, w)),
    "lstm": lambda w: (nn.LSTM(w, 2 * w, batch_first=True), (16, w)),
    "attention": lambda w: (nn.MultiheadAttention(2 * w, 4, batch_first=True), (16, 2 * w)),
    "embedding": lambda w: (nn.Embedding(100 * w, w), (64,)),
    "layer-norm": lambda w: (nn.LayerNorm(4 * w), (16, 4 * w)),
    "batch-norm": lambda w: (nn.BatchNorm2d(w), (w, 12, 12)),
}


@pytest.mark.parametrize(("width", "batch"), [(8, 8), (80, 80)], ids=["small", "large"])
@pytest.mark.parametrize("kind", LAYERS)
def test_adapter(kind, width, batch, device, ratio):
    torch.manual_seed(0)
    layer, shape = LAYERS[kind](width)
    layer.to(device)
    x = torch.randn(batch, *shape, device=device, requires_grad=True)  # as inside a network
    inputs = {"embedding": [torch.randint(100 * width, x.shape, device=device)], "attention": [x] * 3}.get(kind, [x])

    def closure():
        outputs = layer(*inputs)
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        return F.mse_loss(outputs, torch.ones_like(outputs))

    def gradient():
        layer.zero_grad()
        closure().backward()

    opt = kf.KFAC(layer, lr=1e-3, statistics=1, inverses=kf.Interval(None))
    opt.step(closure)
    ratio(lambda: opt.step(closure), gradient, rounds=7)
