import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import odeint
from torch import nn

from kfac_analysis import PROBLEMS, InputError
from kfac_analysis.data import published
from kfac_analysis.problems import autoencoders, finetuning


@pytest.fixture
def small_text(tmp_path):
    (tmp_path / "input.txt").write_text("abcdefg" * 200)
    return tmp_path


@pytest.fixture
def small_corpus(tmp_path):
    """A data folder with a play of 5,000 distinct words, and four images of noise in each split of CIFAR-10."""
    speeches = (f"SPEAKER:\nthe w{n} of w{n + 2500}{'.?,'[n % 3]}\n\n" for n in range(2500))
    (tmp_path / "input.txt").write_text("".join(speeches))
    for seed, name in enumerate(("data_batch_1.bin", "test_batch.bin")):
        records = np.random.default_rng(seed).integers(0, 256, (4, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(tmp_path / name)
    return tmp_path


def test_the_mnist_autoencoder_is_the_published_one(small_mnist):
    problem = PROBLEMS["mnist-autoencoder"](small_mnist)
    layers = [layer.out_features if isinstance(layer, nn.Linear) else "r" for layer in problem.model()]
    assert layers == [1000, "r", 500, "r", 250, "r", 30, 250, "r", 500, "r", 1000, "r", 784]
    assert (problem.train.inputs.min(), problem.train.inputs.max()) == (0, 1)
    assert problem.loss(torch.zeros(20, 784), problem.train.targets) == pytest.approx(784 * math.log(2))
    assert problem.weight_decay == 1e-5


def test_the_faces_loss_is_half_the_squared_error_of_an_example():
    assert autoencoders.half_squared_error(torch.zeros(3, 625), torch.full((3, 625), 2.0)) == 625 * 2


@pytest.mark.parametrize("name", ["shakespeare-lstm", "shakespeare-transformer"])
@pytest.mark.parametrize("training", [True, False])
def test_text_models_predict_the_next_character_without_seeing_it(small_text, name, training):
    problem = PROBLEMS[name](small_text)
    inputs = problem.train.inputs
    assert inputs.flatten().tolist() == [i % 7 for i in range(19 * 64)]
    assert torch.equal(problem.train.targets, (inputs + 1) % 7)
    assert len(problem.held_out) == 2

    model, altered = problem.model().train(training), inputs[:2].clone()
    altered[:, 10:] = 0
    with torch.no_grad():
        before, after = model(inputs[:2]), model(altered)
    torch.testing.assert_close(before[:, :10], after[:, :10])
    assert not torch.allclose(before[:, 10:], after[:, 10:])


@pytest.mark.parametrize(
    "name", ["mnist-cnn", "mnist-gru", "adding-rnn", "shakespeare-lstm", "shakespeare-transformer"]
)
def test_the_loss_is_a_mean_over_examples_and_reaches_every_parameter(small_mnist, name):
    (small_mnist / "input.txt").write_text("abcdefg" * 200)
    problem = PROBLEMS[name](small_mnist)
    model, batch = problem.model(), problem.train[:3]
    whole, *singles = (problem.loss(model(part.inputs), part.targets) for part in [batch, *batch.split(1)])
    torch.testing.assert_close(whole, torch.stack(singles).mean())
    assert all(gradient.any() for gradient in torch.autograd.grad(whole, list(model.parameters())))


def test_the_arm_targets_are_its_tip_in_the_complex_plane_plus_the_stated_noise():
    train = PROBLEMS["arm-regression"](None).train
    tip, heading = 0, 1
    for angle in train.inputs.T:
        heading = heading * torch.exp(1j * angle)
        tip = tip + heading / 8
    assert (train.targets - torch.view_as_real(tip)).std() == pytest.approx(0.01, rel=0.02)


def test_the_resnet_is_judged_on_portraits_that_it_never_saw(monkeypatch):
    numbered = torch.arange(400.0)[:, None, None].expand(400, 64, 64)
    monkeypatch.setattr(published, "olivetti", lambda data_dir: numbered)
    problem = PROBLEMS["faces-resnet"](None)
    shown = [
        (split.inputs.mean((1, 2, 3)) * numbered.std() + 199.5).round() for split in (problem.train, problem.held_out)
    ]
    assert [len(portraits.unique()) for portraits in shown] == [320, 80]
    assert not torch.isin(*shown).any()
    assert torch.equal(torch.cat(shown) // 10, torch.cat([problem.train.targets, problem.held_out.targets]).float())
    assert problem.model()(problem.train.inputs[:3]).shape == (3, 40)


def test_the_context_is_followed_by_its_target(small_text):
    problem = PROBLEMS["shakespeare-mlp"](small_text)
    assert torch.equal(problem.train.targets, (problem.train.inputs[:, 0] + 8) % 7)
    assert problem.model()(problem.train.inputs[:3]).shape == (3, 7)


def test_upscaling_restores_the_size_of_the_digits(small_mnist):
    problem = PROBLEMS["mnist-upscaling"](small_mnist)
    batch = problem.train[:3]
    torch.testing.assert_close(batch.inputs[:, 0, 2, 3], batch.targets[:, 0, 8:12, 12:16].mean((1, 2)))
    assert problem.model()(batch.inputs).shape == batch.targets.shape


def test_taking_the_noise_away_leaves_the_small_digit(small_mnist):
    problem, again = (PROBLEMS["mnist-noise"](small_mnist) for _ in range(2))
    assert torch.equal(problem.train.inputs, again.train.inputs)
    mixed, cosine, sine = problem.train.inputs.split([196, 1, 1], dim=1)
    digits = published.mnist_images(small_mnist)[0].view(-1, 14, 2, 14, 2).mean((2, 4)).flatten(1)
    torch.testing.assert_close(mixed - sine * problem.train.targets, cosine * (2 * digits - 1))
    assert problem.train.targets.std().item() == pytest.approx(1, rel=0.05)
    assert problem.model()(problem.train.inputs).shape == problem.train.targets.shape


def test_the_coordinates_name_the_place_of_their_pixel(monkeypatch):
    numbered = torch.arange(4096.0).view(1, 64, 64)
    monkeypatch.setattr(published, "olivetti", lambda data_dir: numbered)
    problem = PROBLEMS["face-coordinates"](None)
    for split, count, odd in ((problem.train, 3072, False), (problem.held_out, 1024, True)):
        pixels = (split.targets[:, 0] * numbered.std() + numbered.mean()).round()
        places = (torch.atan2(split.inputs[:, [0, 5]], split.inputs[:, [10, 15]]) * 64 / math.pi).round()
        assert torch.equal(places, torch.stack([pixels // 64, pixels % 64], dim=1))
        assert (places % 2 == 1).all(1).tolist() == [odd] * count
    assert problem.model()(problem.train.inputs).shape == problem.train.targets.shape


def test_forecasts_follow_the_lorenz_equations():
    problem = PROBLEMS["lorenz-forecast"](None)
    batch = problem.held_out[:2]
    assert problem.model()(batch.inputs).shape == batch.targets.shape == (2, 3, 16)
    assert torch.equal(batch.inputs[:, 0, -6:], batch.targets[:, 0, :6])  # ten samples ahead

    def velocity(state, time):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    path = batch.targets[0].T * 8 + torch.tensor([0, 0, 25])
    expected = odeint(velocity, path[0].numpy(), [0.04 * sample for sample in range(8)])
    assert (path[:8] - torch.from_numpy(expected)).abs().max() < 0.2


def test_inpainting_hides_the_middle_and_holds_out_whole_people(monkeypatch):
    numbered = torch.arange(400.0)[:, None, None].expand(400, 64, 64)
    monkeypatch.setattr(published, "olivetti", lambda data_dir: numbered)
    problem = PROBLEMS["faces-inpainting"](None)
    people = (problem.held_out.targets.mean((1, 2, 3)) * numbered.std() + 199.5).round() // 10
    assert people.unique().tolist() == list(range(32, 40))
    batch = problem.train[:3]
    assert torch.equal(batch.inputs, batch.targets * nn.functional.pad(torch.zeros(10, 10), [7] * 4, value=1))
    assert problem.model()(batch.inputs).shape == batch.targets.shape


@pytest.mark.parametrize(
    "name",
    [
        *("shakespeare-gpt", "cifar-vit", "cifar-resnet", "generated-recommender", "generated-rare-class"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("shakespeare-finetuning", "cifar-finetuning")),
    ],
)
def test_the_seed_decides_the_model_and_not_the_data(small_corpus, name):
    def loss(problem, seed):
        torch.manual_seed(seed)
        model, batch = problem.model(), problem.held_out[:3]
        value = problem.loss(model(batch.inputs), batch.targets)
        assert all(module.training for module in model.modules())
        assert all(gradient.any() for gradient in torch.autograd.grad(value, list(model.parameters())))
        for parameter in model.parameters():
            parameter.detach().zero_()  # which must not reach the next model
        return value.item()

    first, second = PROBLEMS[name](small_corpus), PROBLEMS[name](small_corpus)
    assert torch.equal(first.train.inputs, second.train.inputs)
    assert torch.equal(first.train.targets, second.train.targets)
    assert loss(first, 0) == loss(first, 0) == loss(second, 0) != loss(second, 1)


def test_the_gpt_has_a_tied_head_and_predicts_words_without_seeing_them(small_corpus):
    problem = PROBLEMS["shakespeare-gpt"](small_corpus)
    model, batch = problem.model(), problem.train[:2]
    assert model.head.weight is model.embedding.weight
    assert len(problem.train.inputs.unique()) == len(model.head.weight) == 4096
    assert torch.equal(batch.inputs[:, 1:], batch.targets[:, :-1])
    logits = model(batch.inputs)
    torch.testing.assert_close(logits[:, :10], model(batch.inputs[:, :10]))
    assert problem.loss(logits, batch.targets).item() == pytest.approx(math.log(4096), rel=0.05)


@pytest.mark.parametrize("name", ["shakespeare-gpt", "shakespeare-finetuning"])
def test_a_text_of_one_word_is_refused(small_text, name):
    with pytest.raises(InputError, match=r"input\.txt has .* are the least"):
        PROBLEMS[name](small_text)


def test_the_ids_of_the_recommender_follow_zipfs_law():
    for ids, size in zip(PROBLEMS["generated-recommender"](None).train.inputs.T, (10_000, 5_000), strict=True):
        counts = ids.bincount()
        assert len(counts) == size
        assert (counts[0] / counts[[9, 99]]).tolist() == pytest.approx([10, 100], rel=0.15)
        assert counts.median() < counts[0] / 1000


def test_one_row_in_a_hundred_has_the_rare_class():
    problem = PROBLEMS["generated-rare-class"](None)
    for split in (problem.train, problem.held_out):
        assert split.targets.mean().item() == pytest.approx(0.01, rel=0.1)


def test_a_spoken_line_is_labelled_by_the_mark_that_it_loses():
    lines, classes = finetuning.spoken_lines("ROMEO:\nWho, I? \nAnd then\n\nJULIET:\nAy.\n\n" * 4)
    assert (lines, classes.tolist()) == (["Who, I", "And then", "Ay"] * 4, [2, 0, 1] * 4)


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [({"model": nn.Linear(2, 2)}, "lambda"), ({"loss": nn.MSELoss}, r"MSELoss\(\)"), ({"train": [1, 2]}, "Examples")],
)
def test_a_problem_names_the_usual_mistakes(mistake, hint):
    with pytest.raises(InputError, match=hint):
        replace(PROBLEMS["small-lstm"](None), **mistake)
