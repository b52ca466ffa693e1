"""Which of a model's matrices are no hidden layer's, told from its modules without a forward pass."""

import re
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from kfac_family.objective.model import WrappedModel

TABLE = re.compile(r"emb|pos|token")
# Not inside a numbered block, where a head is attention's.
HEAD = re.compile(r"([^\d.][^.]*\.)*(\w+_)?(head|classifier|score|logits|readout)")


def outer_parameters(model: nn.Module) -> dict[str, str]:
    """By each parameter's name: that it is an embedding, a head or entrywise, or else the empty text."""
    model = WrappedModel(model).model
    roles = {id(parameter): "the head" for head in _heads(model) for parameter in head.parameters()}
    roles |= {id(parameter): role for parameter, role in _tables(model)}
    named = model.named_parameters()
    return {name.replace("_orig_mod.", ""): roles.get(id(each), "") for name, each in named}


def _tables(model: nn.Module) -> Iterator[tuple[Tensor, str]]:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.LayerNorm | nn.RMSNorm) or "bias" in name:
                yield parameter, "it acts entry by entry"
            elif isinstance(module, nn.Embedding | nn.EmbeddingBag) or TABLE.search(name):
                yield parameter, "an embedding"


def _heads(model: nn.Module) -> list[nn.Module]:
    modules = [(name.replace("._orig_mod", ""), module) for name, module in model.named_modules()]
    told = [getter() for _, each in modules if (getter := getattr(each, "get_output_embeddings", None))]
    named = [layer for name, each in modules if HEAD.fullmatch(name) for layer in _layers(each)[-1:]]
    if heads := [each for each in (*told, *named) if isinstance(each, nn.Module)]:
        return heads
    layers = _layers(model)
    inner = {layer for _, each in modules if isinstance(each, nn.Sequential) for layer in _layers(each)[:-1]}
    reads = {each: _width(each, "in_features", "in_channels", "input_size") for _, each in modules}

    def is_unread(layer: nn.Module) -> bool:
        # A multiple may be split, as attention's joint projection is.
        width = _width(layer, "out_features", "out_channels")
        return not any(width % read == 0 for other, read in reads.items() if read and other is not layer)

    ends: list[nn.Module] = [
        layer for layer in layers if isinstance(layer, nn.Linear) and layer not in inner and is_unread(layer)
    ]
    return ends if len(ends) == 1 and not is_unread(layers[-1]) else layers[-1:]


def _layers(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if isinstance(each, nn.Linear | nn.Bilinear | _ConvNd)]


def _width(module: nn.Module, *names: str) -> int:
    return next((width for name in names if isinstance(width := getattr(module, name, None), int)), 0)
