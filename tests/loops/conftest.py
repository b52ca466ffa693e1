import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
