import runpy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from loops.harness import EXAMPLES, accuracy_in, assert_nothing_active, build, every_method, seeded, weights

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from kfac_family.integrations.transformers import SecondOrderCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = torch.randint(8, (16, 5), generator=torch.Generator().manual_seed(0))
LABELS = TEXTS.masked_fill(torch.arange(5) > torch.arange(16)[:, None] % 4 + 1, -100)  # of unequal lengths
LABELS[:, 0] = -100


def language_model(dropout=0.0):
    sizes = {"vocab_size": 8, "n_positions": 5, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_inner": 4}
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    return seeded(partial(transformers.GPT2LMHeadModel, config))


def make_trainer(model, optimizer, folder, callback=True, **options):
    settings = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **settings | options),
        train_dataset=[{"input_ids": text, "labels": labels} for text, labels in zip(TEXTS, LABELS, strict=True)],
        optimizers=(optimizer, None),
    )
    if callback:
        trainer.add_callback(SecondOrderCallback(trainer))
    return trainer


def test_total_steps_acts_under_the_trainers_constant_schedule(tmp_path):
    moves = []
    for options in ({"total_steps": 200}, {"lr": 0.25}):
        model = language_model()
        make_trainer(
            model, build("kfac", model, **options), tmp_path, max_steps=1, lr_scheduler_type="constant"
        ).train()
        moves.append(weights(model) - weights(language_model()))
    assert moves[0].any()
    assert torch.equal(*moves)


@every_method
def test_the_trainer_takes_the_steps_of_a_plain_loop(method, tmp_path):
    model, plain = language_model(), language_model()
    start, options = weights(plain), {"train_sampling_strategy": "sequential", "max_grad_norm": 0.5}
    make_trainer(model, build(method, model, exact=False), tmp_path, **options).train()
    assert_nothing_active()

    optimizer = build(method, plain, exact=False)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=2)

    def loss(rows, tokens):
        logits = plain(TEXTS[rows]).logits.float()  # as the model's own loss does
        labels = F.pad(LABELS[rows, 1:], (0, 1), value=-100)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / tokens

    for batch in torch.arange(16).split(8):
        optimizer.zero_grad()
        for rows in batch.split(4):
            closure = partial(loss, rows, (LABELS[batch, 1:] != -100).sum())
            with optimizer.record(closure):
                closure().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    assert (weights(model) - weights(plain)).norm() < 1e-6 * (weights(plain) - start).norm()


@pytest.mark.parametrize("method", ["kfac", "kbfgs"])
def test_the_trainers_checkpoint_resumes_exactly(method, tmp_path):
    unbroken, resumed = language_model(dropout=0.1), language_model(dropout=0.1)
    for model, source in ((unbroken, None), (resumed, str(tmp_path / "checkpoint-1"))):
        optimizer = build(method, model, exact=False)
        make_trainer(model, optimizer, tmp_path, save_strategy="steps", save_steps=1).train(source)
    assert not torch.equal(weights(unbroken), weights(language_model()))
    assert torch.equal(weights(resumed), weights(unbroken))


def test_without_the_callback_the_error_names_it(tmp_path):
    model = language_model()
    with pytest.raises(ValueError, match="add the callback"):
        make_trainer(model, build("kfac", model), tmp_path, callback=False).train()


def test_the_callback_refuses_another_optimizer(tmp_path):
    with pytest.raises(TypeError, match="optimizer is AdamW"):
        make_trainer(language_model(), None, tmp_path).train()


def test_an_exception_leaves_nothing_active(tmp_path):
    model = language_model()
    model.lm_head.register_forward_hook(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_trainer(model, build("kbfgs", model), tmp_path).train()
    assert_nothing_active()


def test_the_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "huggingface_trainer.py"), run_name="__main__")
    assert accuracy_in(capsys.readouterr().out) > 0.5
