import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kfac_layers import Sample
from kfac_layers.gram import gram
from layers.checks import chunks_of, close, joined, record
from layers.geometries import convolutions, embeddings, linears, norms, recurrent_modules


def as_forward(case):
    layer, input = case
    return layer, lambda: layer(input.double() if input.is_floating_point() else input)


LAYERS = st.one_of(convolutions(), linears(), norms(), embeddings()).map(as_forward) | recurrent_modules()


@settings(max_examples=100)
@given(LAYERS, st.sampled_from([1, 40, 500]), st.integers(1, 2))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_sums_do_not_depend_on_the_chunks(case, elements, stride):
    layer, forward = case
    whole = record(layer.double(), forward)[1][0]
    a, lengths = joined(whole.inputs())[:, ::stride], whole.lengths()[::stride]
    with chunks_of(elements):
        expanded, pooled = (
            Sample(whole.layout, whole.uses, whole.like, pooled=pooled, stride=stride).inputs()
            for pooled in (False, True)
        )
    close(joined(expanded), a)
    close(expanded.gram(), torch.einsum("gnti,gntj->gij", a, a))
    close(expanded.total()[..., 0], a.sum((1, 2)))
    close(joined(pooled)[:, :, 0], a.sum(2) / lengths.clamp(min=1)[:, None])


@settings(max_examples=150)
@given(convolutions().map(as_forward), st.sampled_from([500, 10**6]))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_sliding_gram_is_that_of_the_rows(case, elements):
    layer, forward = case
    whole = record(layer.double(), forward)[1][0]
    with chunks_of(elements):
        quick = Sample(whole.layout, whole.uses, whole.like).sliding_gram()
    if quick is not None:
        close(quick, torch.einsum("gnti,gntj->gij", a := joined(whole.inputs()), a))


@pytest.mark.parametrize(
    ("layer", "shape", "slides"),
    [
        (nn.Conv1d(2, 2, 4), (9,), True),
        (nn.Conv2d(4, 2, (3, 2), padding=1, groups=2), (6, 5), True),
        (nn.Conv2d(2, 2, 3, stride=2, dilation=2, bias=False), (13, 7), True),
        (nn.ConvTranspose2d(2, 2, 3, stride=2), (4, 4), True),
        (nn.Conv3d(1, 2, 2), (4, 3, 3), True),
        (nn.Conv2d(2, 2, 3, stride=2), (9, 9), False),
    ],
)
def test_patches_slide_where_they_overlap_by_whole_lines(layer, shape, slides):
    x = torch.randn(12, layer.in_channels, *shape).double()
    sample = record(layer.double(), lambda: layer(x))[1][0]
    quick = sample.sliding_gram()
    assert (quick is not None) == slides
    if slides:
        close(quick, torch.einsum("gnti,gntj->gij", a := joined(sample.inputs()), a))


@pytest.mark.parametrize("kind", [nn.Conv3d, nn.ConvTranspose3d])
def test_the_patches_of_one_large_example_never_exist_at_once(kind):
    layer, volume = kind(2, 2, 3, padding=1), torch.randn(1, 2, 40, 40, 40)
    _, (sample,) = record(layer, lambda: layer(volume))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        sample.inputs().gram()
    all_patches = 27 * volume.nbytes
    assert max(event.self_cpu_memory_usage for event in profile.events()) < all_patches / 3


@pytest.mark.parametrize("share", [0.0, 0.1, 0.5, 1.0])
@pytest.mark.parametrize(("groups", "count"), [(1, 200), (2, 101)])
def test_gram_with_zero_columns(groups, count, share):
    x = torch.randn(groups, count, 450).double() * (torch.rand(450) < share)
    x[-1, -1, 7] = -1.0  # used by one late row only
    torch.testing.assert_close(gram(x), x.mT @ x)
