"""The fitted matrices against an independent implementation, where they are not exact."""

import pytest
import torch

import kfac_family as kf
from analysis.test_curvlinops import LOSSES, MODELS, curvlinops
from oracles import error, identity_like, weights


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("network", MODELS)
@pytest.mark.parametrize("sharing", ["expand", "reduce"])
@pytest.mark.parametrize("fisher", ["exact", "empirical"])
@pytest.mark.parametrize("fit", [kf.kfac, kf.ekfac])
def test_the_matrices_agree(device, fit, fisher, sharing, network, loss):
    if (fit, sharing, network) == (kf.ekfac, "reduce", "cnn"):
        pytest.skip("pooled patches leave A a null space, whose basis is chosen by rounding")
    (build, shape), (loss_of, labels) = MODELS[network], LOSSES[loss]
    model, x, y = build().to(device, torch.float64), torch.randn(shape).to(device, torch.float64), labels().to(device)
    batches = list(zip(x.split(5), y.split(5), strict=True))
    ours = fit(model, batches, fisher, loss=lambda batch: loss_of(model(batch[0]), batch[1]), sharing=sharing)
    theirs = getattr(curvlinops, f"{fit.__name__.upper()}LinearOperator")(
        model,
        loss_of,
        list(model.parameters()),
        batches,
        fisher_type="type-2" if fisher == "exact" else fisher,
        kfac_approx=sharing,
        separate_weight_and_bias=False,
        check_deterministic=False,
    )
    assert error(ours.to_dense(), theirs @ identity_like(weights(model))) < 1e-9
