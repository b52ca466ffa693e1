"""A user's part is stacked, saved and damped as the built-in ones are, and a wrong one gets a message."""

import copy
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
from kfac_family.curvature.estimation import stacks
from loops.harness import METHODS, assert_identical, leaves, through_a_file, weights
from oracles import error


def chain(depth=4, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(5, 5), nn.Tanh())))
    x, y = torch.randn(2, 24, 5).to(device, torch.float64)
    return model.to(device, torch.float64), lambda: F.mse_loss(model(x), y)


def moved(build, steps=6, device="cpu"):
    model, closure = chain(device=device)
    start, opt = weights(model), build(model)
    for _ in range(steps):
        opt.step(closure)
    assert not opt.diagnostics["skipped"]
    return weights(model) - start


def variant(**changes):
    return lambda model: kf.KFAC(model).replace(**changes)


def heights(opt, **kind):
    return [len(stack.blocks) for stack in stacks.stacks(opt.preconditioner.blocks, True, **kind)]


class Empty(kf.Cholesky):
    pass


class Mixing(kf.MomentFactor):
    """Right for one block at a time only."""

    def invert(self, moment, damping):
        return torch.linalg.inv(moment + (damping + moment.abs().mean()) * torch.eye(moment.shape[-1]).to(moment))


class WithoutGroups(kf.MomentFactor):
    def invert(self, moment, damping):
        return torch.linalg.inv(moment[0] + damping[0] * torch.eye(moment.shape[-1]).to(moment))


class Normalised(kf.Kronecker):
    def apply(self, matrix):
        return super().apply(matrix) / matrix.norm()


class ByName(kf.Kronecker):
    def fitted(self, layout, wide_inputs, wide_outputs):
        rule = self.copied(layout)
        rule.inputs = kf.Eigen(1 / (1 + int(layout.names[0][0])))
        return rule


class GroupwiseByName(ByName, groupwise=True):
    fitted = ByName.fitted


class Remembering(kf.Kronecker, groupwise=True):
    sizes_seen = kf.saved("sizes", [])

    def factorise(self, moments, damping):
        self.sizes_seen = [*self.sizes_seen[-1:], self.sizes(moments).outputs]
        return super().factorise(moments, damping)

    def apply(self, matrix):
        return super().apply(matrix) * self.sizes_seen[0].sqrt()


class Adagrad(kf.Kronecker, groupwise=True):
    total = kf.saved("total", 1e-3)

    def apply(self, matrix):
        self.total = self.total + matrix.square()
        return super().apply(matrix) / self.total.sqrt()


class Pivoted(kf.MomentFactor):
    """A tuple, with integers in it."""

    def invert(self, moment, damping):
        return torch.linalg.lu_factor(moment + damping * torch.eye(moment.shape[-1]).to(moment))

    def solve(self, inverse, matrix):
        return torch.linalg.lu_solve(*inverse, matrix)


class GroupwisePivoted(Pivoted, groupwise=True):
    invert, solve = Pivoted.invert, Pivoted.solve


class Smoothed(kf.Kronecker, groupwise=True):
    """State of its own, which `apply` reads."""

    size = kf.saved("size")

    def absorb(self, statistics, weight):
        super().absorb(statistics, weight)
        new = statistics["outputs"].sum((1, 2), keepdim=True).abs().sqrt()
        self.size = new if self.size is None else (self.size + new) / 2

    def apply(self, matrix):
        return super().apply(matrix) * self.size


@pytest.mark.parametrize(
    ("changes", "products", "updates"),
    [
        ({"inputs": Empty(), "outputs": Empty()}, 4, 4),
        ({"inputs": Mixing()}, 4, 1),
        ({"inputs": WithoutGroups()}, 1, 1),
        ({"rule": Normalised()}, 1, 1),
        ({"rule": ByName()}, 1, 1),
        ({"rule": GroupwiseByName()}, 1, 1),
        ({"rule": Adagrad()}, 4, 4),
        ({"rule": Remembering()}, 4, 4),
        ({"inputs": Pivoted()}, 1, 1),
        ({"inputs": GroupwisePivoted()}, 4, 4),
        ({"rule": Smoothed()}, 4, 4),
        ({"rule": Smoothed(), "source": kf.GradientMoments(), "damping": 0.1, "steps": []}, 4, 4),
    ],
    ids=lambda value: type(next(iter(value.values()))).__name__ if isinstance(value, dict) else None,
)
def test_a_part_is_stacked_as_far_as_that_changes_nothing(changes, products, updates, device, monkeypatch):
    model, closure = chain()
    (opt := variant(**changes)(model)).step(closure)
    assert (max(heights(opt, products=True)), max(heights(opt))) == (products, updates)
    together = moved(variant(**changes), device=device)
    for name in ("CPU_ELEMENTS", "ACCELERATOR_ELEMENTS"):
        monkeypatch.setattr(stacks, name, 0)
    assert error(together, moved(variant(**changes), device=device)) < 1e-9


class Sketch(kf.MomentFactor):
    """It keeps A with its columns reversed, so that the diagonal of what it stores is not A's."""

    def measure(self, rows):
        return rows.gram().flip(2)

    def invert(self, moment, damping):
        return kf.Cholesky().invert(moment.flip(2), damping)


class OwnNames(kf.Rule):
    """K-FAC again, with names that the library might have wanted, and a tuple for its inverses."""

    def measure_inputs(self, inputs, sample):
        return {"rows": inputs.gram()}

    def measure_outputs(self, inputs, outputs):
        return {"examples": outputs.gram()}

    def factorise(self, moments, damping):
        shares = kf.TraceRatio(continuous=True).divide(damping, self.sizes(moments))
        sides = moments["rows"], moments["examples"]
        return tuple(kf.Cholesky().invert(*pair) for pair in zip(sides, shares, strict=True))

    def apply(self, matrix):
        return self.inverses[1] @ matrix @ self.inverses[0]


SPELLINGS = [{"inputs": Pivoted()}, {"inputs": Sketch(), "outputs": Sketch()}, {"rule": OwnNames()}]


@pytest.mark.parametrize("changes", SPELLINGS, ids=["tuple", "sketch", "names"])
def test_k_fac_in_another_spelling_takes_its_steps_and_resumes(changes, device):
    relative = {"damping": kf.Constant(0.04, relative=True)}
    expected = moved(variant(**relative), device=device)
    assert error(moved(variant(**changes, **relative), device=device), expected) < 1e-9

    (model, closure), (twin, twin_closure) = chain(), chain()
    opt, other = variant(**changes)(model), variant(**changes)(twin)
    opt.step(closure)
    twin.load_state_dict(model.state_dict())
    other.load_state_dict(through_a_file(opt.state_dict()))
    opt.step(closure), other.step(twin_closure)
    assert torch.equal(weights(model), weights(twin))


def test_a_fallback_with_names_of_its_own_has_the_scale_of_the_built_in_one():
    def trained(fallback):
        torch.manual_seed(0)
        model, x = nn.ParameterList([torch.randn(4, 3).double()]), torch.randn(16, 4, 3).double()
        opt = kf.KFAC(model, damping=0.1).replace(fallback=fallback)
        for _ in range(3):
            opt.step(lambda: F.mse_loss(x * model[0], x))
        return weights(model)

    assert error(trained(OwnNames()), trained(kf.Kronecker(split=kf.TraceRatio(continuous=True)))) < 1e-9


class Signs(kf.Rule):
    def apply(self, matrix):
        return matrix.sign()


@pytest.mark.parametrize(("source", "damping"), [(kf.Fisher(), kf.Relaxing()), (kf.GradientMoments(), 1.0)])
def test_a_rule_may_keep_nothing(source, damping):
    model, closure = chain()
    start = weights(model)
    kf.SecondOrder(model, kf.Estimator(source, Signs(), fallback=Signs()), lr=0.01, damping=damping).step(closure)
    gradient = torch.cat([each.grad.flatten() for each in model.parameters()])
    assert error(weights(model) - start, -0.01 * gradient.sign()) < 1e-12


def broken(base, **methods):
    return type("Wrong", (base,), methods)()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": broken(kf.Kronecker, apply=lambda self, matrix: matrix[0, 0])}, r"apply must return .* \(1, 5, 6\)"),
        ({"rule": broken(kf.Kronecker, apply=lambda self, matrix: None)}, "apply must return .* not None"),
        ({"rule": broken(Signs, factorise=lambda self, moments, damping: {"a": 0.5})}, "Wrong holds a float"),
        ({"rule": broken(Signs, measure_inputs=lambda self, rows, sample: rows.gram())}, "Wrong measured a tensor"),
        ({"rule": broken(OwnNames, measure_outputs=lambda self, a, g: {"rows": g.gram()})}, "Two .* named 'rows'"),
        ({"inputs": broken(kf.Cholesky, invert=Pivoted.invert)}, "Wrong returned a tuple, so it needs its own `solve`"),
        (
            {"inputs": broken(kf.Cholesky, invert=lambda _, moment, share: moment.add_(share)), "damping": 1},
            "changes its",
        ),
        ({"source": broken(kf.Fisher, measure=lambda *given: None)}, r"Wrong gave no statistics for 0\.weight"),
        ({"solver": broken(kf.Solver, solve=lambda self, step: torch.ones(3))}, "Wrong must return a dict"),
        ({"solver": broken(kf.Solver, solve=lambda _, step: dict.fromkeys(step.signal, torch.ones(1)))}, "and shapes"),
        ({"solver": broken(kf.Solver, solve=lambda self, step: step.curvature_times(step.signal))}, "Need.CURVATURE"),
        ({"steps": [broken(kf.StepRule, shape_update=lambda self, step, update: step.change(update))]}, "Need.REPLAY"),
        ({"steps": [broken(kf.StepRule, shape_signal=lambda self, step: step.report(self, "x", 1))]}, "declared"),
    ],
)
def test_a_wrong_part_gets_a_message_and_changes_nothing(changes, message):
    model, closure = chain()
    opt, start = variant(**changes)(model), weights(model)
    before = copy.deepcopy(opt.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(closure)
    assert torch.equal(weights(model), start)
    assert_identical(opt.state_dict(), before)


def test_a_groupwise_rule_must_declare_its_state():
    class Forgetful(kf.Kronecker, groupwise=True):
        def absorb(self, statistics, weight):
            super().absorb(statistics, weight)
            self.size = statistics["inputs"]

    with pytest.raises(ValueError, match=r"must declare size with kf\.saved"):
        moved(lambda model: kf.Shampoo(model).replace(rule=Forgetful()))


def test_renaming_a_class_or_its_declared_state_changes_no_checkpoint():
    def heavy_ball(name, attribute):
        def shape_update(self, step, update):
            old = getattr(self, attribute)
            setattr(self, attribute, {key: each + 0.5 * old.get(key, 0) for key, each in update.items()})
            return getattr(self, attribute)

        body = {attribute: kf.saved("velocity", {}), "shape_update": shape_update}
        return variant(steps=[type(name, (kf.StepRule,), body, saved_as="heavy ball")()], damping=1.0)

    (model, closure), (twin, twin_closure) = chain(), chain()
    old, new = heavy_ball("Old", "_v")(model), heavy_ball("New", "_velocity")(twin)
    old.step(closure)
    twin.load_state_dict(model.state_dict())
    new.load_state_dict(old.state_dict())
    old.step(closure), new.step(twin_closure)
    assert torch.equal(weights(model), weights(twin))
    assert_identical(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("method", METHODS)
def test_built_in_parts_declare_all_but_their_settings(method):
    model, closure = chain(1)
    opt = kf.METHODS[method](model)
    for _ in range(3):
        opt.step(closure)
    parts = [part for part in opt.recipe.parts(idle=True) if type(part).__name__ in kf.__all__]
    containers = kf.Recipe, kf.Preconditioner, kf.Blocks
    for part in (part for part in parts if not isinstance(part, containers)):
        assert set(part.state()["settings"]) <= {*part.keywords(), "relative", "cheap", "damping_tolerance"}, part
    assert not [path for path in leaves(opt.recipe.state()) if "/_" in path.replace("/__part__", "")]


class Shortening(kf.StepRule):
    reports = ("length",)

    def shape_update(self, step, update):
        step.report(self, "length", float(torch.nn.utils.get_total_norm(update.values())))
        return update


class Following(kf.Policy):
    consults: ClassVar = {"length": True}

    def adapt(self, step):
        (self.value,) = step.reports_for(self).values()


def test_a_part_gets_the_reports_that_it_declares_or_is_refused():
    model, closure = chain()
    start, opt = weights(model), variant(damping=Following(1.0), steps=[kf.TrustRegion(), Shortening()])(model)
    opt.step(closure)
    assert opt.recipe.damping.value == pytest.approx(float((weights(model) - start).norm()))
    with pytest.raises(ValueError, match="Following consults 'length', which no solver or step rule before it reports"):
        variant(damping=Following(1.0))(model)


def test_a_subclass_clashes_as_its_parent_does_and_a_namesake_does_not():
    model, _ = chain()
    with pytest.raises(ValueError, match="QuadraticModel cannot work with Wrong: both set the momentum"):
        variant(steps=[broken(kf.Momentum), kf.QuadraticModel()])(model)
    opt = variant(steps=[type("Momentum", (kf.StepRule,), {})(), kf.QuadraticModel()])(model)
    assert len(opt.recipe.rules) == 2


class Nested(kf.StepRule):
    history = kf.saved("history", {"sizes": [], "by name": {}})

    def __init__(self):
        self.inner = (kf.Momentum(0.5),)

    def group_defaults(self):
        return self.inner[0].group_defaults()

    def shape_signal(self, step):
        self.inner[0].shape_signal(step)
        self.history["sizes"].append(step.signal["0.weight"].norm())
        self.history["by name"]["0.weight"] = step.signal["0.weight"]


def test_nested_state_is_each_part_s_own_and_is_put_back_and_loaded():
    model, closure = chain()
    opt, other = (variant(steps=[Nested()])(model) for _ in range(2))
    opt.step(closure)
    assert other.recipe.rules[0].history == {"sizes": [], "by name": {}}
    before = copy.deepcopy(opt.state_dict())
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step(lambda: closure() * torch.nan)
    assert_identical(opt.state_dict(), before)
    other.load_state_dict(before)
    assert_identical(other.state_dict(), before)


def test_a_block_that_gets_no_inverse_at_all_stops_the_step():
    model, closure = chain()
    opt, start = (
        variant(inputs=broken(kf.Cholesky, invert=lambda _, moment, damping: moment / 0))(model),
        weights(model),
    )
    with pytest.warns(RuntimeWarning, match="its factors held inf or nan"):
        opt.step(closure)
    assert torch.equal(weights(model), start)


def test_a_signal_may_be_returned():
    def setting(self, step):
        step.signal = returning(self, step)

    def returning(self, step):
        return {name: each.sign() for name, each in step.signal.items()}

    one, other = (moved(variant(steps=[broken(kf.StepRule, shape_signal=each)])) for each in (setting, returning))
    assert torch.equal(one, other)


@pytest.mark.parametrize("base", [kf.StepRule, kf.Momentum, kf.TrustRegion])
def test_a_subclass_that_turns_the_update_is_not_taken_for_step_control(base):
    assert not broken(base, shape_update=lambda self, step, update: update).only_controls()
    assert broken(base).only_controls() == (base is not kf.StepRule)
