"""From Python 3.14 an annotation may name, without quotes, what only a type checker imports."""

import sys

import pytest
from torch import nn

import kfac_family as kf
from kfac_analysis.training.naming import keywords_of

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


def test_a_part_has_its_settings():
    class Own(kf.StepRule):
        def __init__(self, share: Share = 0.5):  # noqa: F821
            self.share = share

    assert Own().replace(share=0.25).share == 0.25
    assert kf.KFAC(nn.Linear(2, 2)).replace(steps=[Own()]).state_dict()


def test_a_method_has_its_keywords():
    def method(model: Model, lr: Rate = 0.1):  # noqa: F821
        return kf.KFAC(model, lr=lr)

    assert keywords_of(method) == (["lr"], False)
