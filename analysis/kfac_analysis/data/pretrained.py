"""Pretrained networks and their tokenizers, from the Hugging Face Hub or its cache."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kfac_analysis.errors import InputError


def network(name: str) -> Any:
    """Without its head. Weights in any format but safetensors are refused, as they are pickles."""
    return _load("AutoModel", name, use_safetensors=True)


def tokens(name: str, lines: list[str], length: int) -> Tensor:
    """The ids, (lines, length). A short line is padded, and a long one loses its start."""
    tokenizer = _load("AutoTokenizer", name, truncation_side="left")
    # Without its vocabulary, a tokenizer still loads, and calls every word unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"The copy of {name} in the Hugging Face cache has no vocabulary. Download it again.")
    return torch.tensor(tokenizer(lines, padding="max_length", truncation=True, max_length=length)["input_ids"])


def _load(loader: str, name: str, **options: object) -> Any:
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        raise InputError(f"{name} needs the transformers extra: pip install 'kfac-family[transformers]'") from error
    try:
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the tokenizers and safetensors each raise types of their own.
        raise InputError(
            f"Could not load {name} from the Hugging Face Hub or its cache, which HF_HOME names: {error}"
        ) from error
