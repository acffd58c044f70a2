"""It behaves as any module does, in the loops and on the models that people have."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from problems import blobs, flat, mlp
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import priorwise as pw
from priorwise.errors import FileError, ModelError, ObjectiveError

X, Y = blobs(12)


def gradients(bnn, loss):
    """Of `loss()`, always at the same noise."""
    torch.manual_seed(1)
    bnn.zero_grad()
    loss().backward()
    return torch.cat([p.grad.flatten() for p in bnn.parameters() if p.requires_grad])


def objective(bnn, run=None):
    return lambda: cross_entropy((bnn if run is None else run)(X), Y) + bnn.penalty() / 100


def stepped(bnn):
    gradients(bnn, objective(bnn))
    torch.optim.Adam(bnn.parameters(), 0.01).step()
    return bnn


class Checkpointed(nn.Module):
    """Its checkpoint is a method that reads a weight itself, and its output is no tensor."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.reentrant = None

    def block(self, x):
        return (self.middle(x).tanh() @ self.middle.weight).tanh()

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            plain = self.reentrant is None
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return Normal(self.last(x), 1.0, validate_args=False)


@pytest.mark.filterwarnings("ignore:None of the inputs")  # torch's, for nested reentrant ones
@pytest.mark.parametrize("family", ["gaussian", "low-rank"])
@pytest.mark.parametrize("around", [None, False, True])
@pytest.mark.parametrize("inside", [None, False, True])
def test_each_recomputation_sees_the_draw_of_its_own_pass(inside, around, family):
    bnn = pw.Variational(Checkpointed(), family=family, init_sigma=0.3)

    def one(x):
        return bnn(x).log_prob(torch.ones(()))

    def three_passes(run):
        return sum(k * run(X.clone().requires_grad_()).mean() for k in (1, 2, 3)) + bnn.penalty()

    expected = gradients(bnn, lambda: three_passes(one))
    bnn.model.reentrant = inside
    run = one if around is None else lambda x: checkpoint(one, x, use_reentrant=around)
    torch.testing.assert_close(gradients(bnn, lambda: three_passes(run)), expected)
    assert isinstance(bnn.model.middle.weight, nn.Parameter)


@pytest.mark.parametrize("around", [False, True])
def test_a_gradient_penalty_recomputes_at_its_own_draw(around):
    bnn = pw.Variational(Checkpointed(), init_sigma=0.3)

    def objective(run):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(run(2 * x).sum(), x, create_graph=True)
        return slope.square().sum() + run(X).sum()

    def one(x):
        return bnn(x).mean

    expected = gradients(bnn, lambda: objective(one))
    bnn.model.reentrant = False
    run = (lambda x: checkpoint(one, x, use_reentrant=False)) if around else one
    torch.testing.assert_close(gradients(bnn, lambda: objective(run)), expected)
    assert isinstance(bnn.model.middle.weight, nn.Parameter)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_retained_graph_sees_the_same_draw_again(reentrant):
    bnn = pw.Variational(Checkpointed(), init_sigma=0.3)
    bnn.model.reentrant = reentrant
    loss = bnn(X).mean.square().sum()
    loss.backward(retain_graph=True)
    once = bnn.model.middle.weight.grad.clone()
    bnn(X)
    loss.backward()
    torch.testing.assert_close(bnn.model.middle.weight.grad, 2 * once)


def test_accumulation_in_any_order_gives_the_whole_batchs_gradient():
    bnn = pw.Variational(mlp(4, 8, 3))

    def in_halves():
        with bnn.one_draw():
            first = cross_entropy(bnn(X[:6]), Y[:6]) / 2
            first.backward()
            (bnn.penalty() / 200).backward()
            penalty = bnn.penalty() / 200
            return cross_entropy(bnn(X[6:]), Y[6:]) / 2 + penalty

    torch.testing.assert_close(gradients(bnn, in_halves), gradients(bnn, objective(bnn)))
    nn.utils.clip_grad_norm_(bnn.parameters(), 0.01)
    assert nn.utils.get_total_norm([p.grad for p in bnn.parameters()]) <= 0.0101


def test_it_draws_in_eval_mode_too_and_runs_at_the_mean_on_request():
    model = mlp(4, 8, 3)
    bnn = pw.Variational(model).eval()
    with torch.inference_mode():
        assert not torch.equal(bnn(X), bnn(X))
    with bnn.mean_weights():
        assert torch.equal(bnn(X), model(X))
    with bnn.one_draw():
        assert torch.equal(bnn(X), bnn.model(X))
        assert not torch.equal(bnn(X), model(X))


def test_autocast_casts_each_new_draw():
    bnn = pw.Variational(mlp(4, 8, 3))
    expected = gradients(bnn, objective(bnn))
    with torch.autocast("cpu", torch.bfloat16):
        assert bnn(X).dtype == torch.bfloat16
        assert not torch.equal(bnn(X), bnn(X))
        found = gradients(bnn, objective(bnn))
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_torch_compile_traces_the_model_once_and_changes_nothing():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    bnn = pw.Variational(mlp(4, 128, 128, 3))  # wide enough to get the quick layers
    compiled = torch.compile(bnn, backend=backend)
    for _ in range(3):
        expected = gradients(bnn, objective(stepped(bnn)))
        torch.testing.assert_close(gradients(bnn, objective(bnn, compiled)), expected)
    assert len(graphs) == 1
    with bnn.mean_weights():
        torch.testing.assert_close(compiled(X), bnn.posterior().mean_model()(X))


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_models_checkpoints_see_their_draws(whole):
    bnn = pw.Variational(Checkpointed(), init_sigma=0.3)
    bnn.model.reentrant = False

    def two_passes(run):
        return lambda: run(X).mean.square().sum() + run(X).mean.sum() + bnn.penalty()

    expected = gradients(bnn, two_passes(bnn))
    if not whole:
        bnn.model.compile(backend="eager", fullgraph=True)
    run = torch.compile(bnn, backend="eager") if whole else bnn
    torch.testing.assert_close(gradients(bnn, two_passes(run)), expected)


def test_wide_layers_match_torchs_under_a_checkpoint_and_after_pickling():
    model, x = mlp(128, 128, 3), torch.randn(64, 128)
    bnn = pickle.loads(pickle.dumps(pw.Variational(model, family="dirac")))
    checkpoint(bnn, x, use_reentrant=False).square().mean().backward()
    model(x).square().mean().backward()
    torch.testing.assert_close(bnn.model[0].weight.grad, model[0].weight.grad)


def test_a_pickle_names_no_private_class():
    class Names(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    names = set()
    families = {"0.*": "gaussian", "2.weight": "gaussian", "2.bias": "full"}
    bnn = stepped(pw.Variational(mlp(4, 2048, 8), family=families, penalty=pw.KL(Normal(0, 1))))
    bnn.note = "the user's"
    other = Names(io.BytesIO(pickle.dumps(bnn))).load()
    assert {name for name in names if name.startswith("priorwise.")} == {
        "priorwise._util.pickling.blank",
        "priorwise.training.variational.copy_on_load",
    }
    assert other.note == bnn.note and list(other.state_dict()) == list(bnn.state_dict())
    assert type(other.model[2].forward) is type(bnn.model[2].forward)


def test_a_pickle_from_a_later_release_is_refused():
    blank, arguments, state = pw.Variational(mlp(4, 8, 3)).__reduce__()
    with pytest.raises(FileError, match="later priorwise"):
        blank(*arguments).__setstate__(state | {"version": state["version"] + 1})


def through_state_dict(bnn, **options):
    file = io.BytesIO()
    torch.save(bnn.state_dict(), file)
    other = pw.Variational(mlp(4, 8, 3, seed=5), **options)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


@pytest.mark.parametrize("options", [{}, {"pretrained": True}, {"family": "full"}], ids=str)
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_copy_made_in_mid_step_has_the_same_objective_and_its_own_life(way, options):
    bnn = stepped(pw.Variational(mlp(4, 8, 3), **options))
    bnn(X)
    other = {
        "state_dict": lambda: through_state_dict(bnn, **options),
        "deepcopy": lambda: copy.deepcopy(bnn),
        "pickle": lambda: pickle.loads(pickle.dumps(bnn)),
    }[way]()
    expected = gradients(bnn, objective(bnn))
    assert torch.equal(gradients(other, objective(other)), expected)
    stepped(other)
    assert torch.equal(gradients(bnn, objective(bnn)), expected)


@pytest.mark.parametrize("family", ["gaussian", "low-rank"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("before", [False, True])
def test_other_dtypes(dtype, family, before):
    reference = pw.Variational(mlp(4, 8, 3), family=family)
    bnn = pw.Variational(mlp(4, 8, 3).to(dtype if before else torch.float32), family=family)
    bnn.to(dtype)
    assert bnn.penalty().item() == pytest.approx(reference.penalty().item(), rel=2e-3)
    assert gradients(bnn, objective(bnn, lambda x: bnn(x.to(dtype)))).isfinite().all()
    assert bnn.model[0].weight.grad.dtype == dtype
    assert bnn.posterior().predict(X).probs.isfinite().all()


@pytest.mark.parametrize("before", [False, True])
def test_a_bfloat16_models_scales_take_steps_too_small_for_bfloat16(before):
    model = torch.nn.Linear(4, 4).to(torch.bfloat16 if before else torch.float32)
    bnn = pw.Variational(model, penalty=pw.KL("-theta**2/2"), init_sigma=1e-3).bfloat16()
    scales = bnn.parameter_groups()[1]["params"]
    for rate, steps in (4.0, 1), (1e-3, 50):
        optimiser, start = torch.optim.Adam(scales, rate), bnn.posterior().std["weight"]
        for _ in range(steps):
            optimiser.zero_grad()
            bnn.penalty().backward()
            optimiser.step()
    growth = (bnn.posterior().std["weight"] / start).log()
    torch.testing.assert_close(growth, torch.full_like(growth, 0.05), atol=1e-3, rtol=0)


def test_no_float64_tensor_is_moved_to_a_device_that_has_none(monkeypatch):
    moved = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                moved.append(result.dtype)
            return result

    bnn = pw.Variational(mlp(4, 8, 3))
    monkeypatch.setattr(
        "priorwise.training.variational.groups.widest_dtype",
        lambda like: torch.float32 if like.is_meta else torch.float64,
    )
    with Watching():
        bnn.to("meta")
    assert set(moved) == {torch.float32} and all(each.is_meta for each in bnn.buffers())


@pytest.mark.parametrize("change", ["assigned", "converted", "strided", "frozen"])
def test_a_change_between_steps_is_noticed(change):
    def changed(bnn):
        if change == "assigned":
            bnn.load_state_dict(pw.Variational(mlp(4, 8, 3, seed=5)).state_dict(), assign=True)
        elif change == "converted":
            bnn.model[2].double().register_forward_pre_hook(lambda _, x: x[0].double())
        elif change == "strided":
            bnn.model[0].weight.data = bnn.model[0].weight.data.T.contiguous().T
        else:
            bnn.model[0].requires_grad_(False)
        return gradients(bnn, objective(bnn))

    used, new = (pw.Variational(mlp(4, 8, 3)) for _ in range(2))
    gradients(used, objective(used))
    assert torch.equal(changed(used), changed(new))


def test_a_weight_that_is_resized_alone_is_refused():
    bnn = stepped(pw.Variational(mlp(4, 8, 3)))
    bnn.model[2].bias.data = torch.zeros(500)
    with pytest.raises(RuntimeError, match="resized"):
        bnn(X)


def test_no_noise_is_left_after_a_failure_in_either_pass():
    model = mlp(4, 8, 3)
    bnn, before = pw.Variational(model), model(X)

    def fail(gradient):
        raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError):
        bnn(X[:, :2])
    assert torch.equal(bnn.model(X), before)
    x = X.clone().requires_grad_()
    x.register_hook(fail)
    with pytest.raises(RuntimeError):
        bnn(x).sum().backward()
    assert torch.equal(bnn.model(X), before)
    stepped(bnn)
    assert torch.equal(model(X), before)
    assert [name for name, _ in model.named_parameters()][:2] == ["0.weight", "0.bias"]


def test_a_kept_loss_does_not_keep_the_draw_and_a_dropped_module_is_freed():
    bnn, seen = pw.Variational(mlp(4, 8, 3)), []
    bnn.model[0].register_forward_pre_hook(lambda m, _: seen.append(weakref.ref(m.weight)))
    loss = objective(bnn)()
    loss.backward()
    assert seen[0]() is None
    bnn(X)
    mean = weakref.ref(bnn.model[0].weight)
    del bnn, loss
    gc.collect()
    assert mean() is None


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4, padding_idx=0)
        self.lstm = nn.LSTM(4, 4, num_layers=2, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.lstm(self.embed(tokens))[0]
        return self.head(self.norm(self.attention(x, x, x)[0][:, -1]))


def test_recurrent_attention_tied_and_normalised_layers_run_at_the_draw():
    model, tokens = Language(), torch.randint(7, (5, 3))
    bnn = pw.Variational(model, init_sigma=0.1)
    with bnn.one_draw():
        drawn = {name: weight.detach() for name, weight in bnn.model.named_parameters()}
        output = bnn(tokens)
    assert bnn.random == tuple(drawn) == tuple(dict(model.named_parameters()))
    assert not any(torch.equal(drawn[name], p) for name, p in model.named_parameters())
    expected = torch.func.functional_call(copy.deepcopy(model), drawn, tokens)
    torch.testing.assert_close(output, expected)

    output.square().sum().backward()
    assert all(p.grad is not None for p in bnn.parameters())
    posterior = pickle.loads(pickle.dumps(copy.deepcopy(bnn))).posterior()
    plain = posterior.mean_model()
    assert plain.head.weight is plain.embed.weight
    assert plain.norm.running_mean.any() and not model.norm.running_mean.any()
    with bnn.eval().mean_weights():
        torch.testing.assert_close(plain(tokens), bnn(tokens))


@pytest.mark.parametrize("tied", [False, True])
def test_a_padding_row_has_noise_only_if_an_output_layer_shares_it(tied):
    model = Language()
    model.head = model.head if tied else nn.Linear(4, 7)
    bnn = pw.Variational(model, init_sigma=0.1)
    with bnn.one_draw():
        assert bnn.model.embed.weight[0].any() == tied
    assert bnn.posterior().std["embed.weight"][0].any() == tied


def test_frozen_weights_get_no_noise_and_no_copy():
    model = mlp(4, 8, 3)
    model[0].requires_grad_(False)
    bnn = stepped(pw.Variational(model))
    assert bnn.random == tuple(bnn.posterior().mean) == ("2.weight", "2.bias")
    with bnn.one_draw():
        assert bnn.model[0].weight.data_ptr() == model[0].weight.data_ptr()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_torchscript_body_comes_through_with_its_statistics():
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    model = nn.Sequential(torch.jit.script(body), mlp(4, 8, 3))
    bnn = copy.deepcopy(stepped(pw.Variational(model)))
    posterior = stepped(bnn).posterior()
    with bnn.eval().mean_weights():
        expected = bnn(X)
    stepped(bnn.train())
    torch.testing.assert_close(posterior.mean_model()(X), expected)
    assert not body[1].running_mean.any()


def test_a_model_that_reaches_past_its_copy_is_refused():
    class Closure(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)
            self.run = lambda x: self.layer(x)

        def forward(self, x):
            return self.run(x)

    with pytest.raises(ModelError, match="still uses"):
        pw.Variational(Closure())(X)


def test_a_classifier_is_recognised_and_its_posterior_is_a_copy_that_saves(tmp_path):
    model = mlp(4, 8, 3)
    bnn = stepped(pw.Variational(model))
    posterior = bnn.posterior()
    posterior.save(tmp_path / "posterior")
    stepped(bnn)
    loaded = pw.load(tmp_path / "posterior", model)
    assert torch.equal(flat(loaded.mean), flat(posterior.mean))
    assert torch.equal(loaded.predict(X).probs, posterior.predict(X).probs)
    assert posterior.predict(X).labels.shape == Y.shape


def test_a_regressor_is_not_taken_for_a_classifier_and_needs_its_noise():
    bnn = pw.Variational(mlp(4, 8, 3))
    (bnn(X) - X[:, :3]).square().mean().backward()
    prediction = through_state_dict(bnn).posterior().predict(X)
    assert prediction.mean.shape == (12, 3)
    with pytest.raises(ObjectiveError, match="loss="):
        prediction.interval(0.9)
    with pytest.raises(ObjectiveError, match="log_noise"):
        bnn.posterior(pw.losses.Gaussian())
    posterior = bnn.posterior(pw.losses.Gaussian(), learned={"log_noise": 0.0})
    torch.testing.assert_close(posterior.predict(X).noise_std, torch.ones(12, 3))


@pytest.mark.parametrize("shown", ["probabilities", "one row first"])
def test_the_output_is_judged_by_the_pass_that_trains(shown):
    ending = nn.Softmax(-1) if shown == "probabilities" else nn.Identity()
    bnn = pw.Variational(nn.Sequential(mlp(4, 8, 3), ending), init_sigma=1e-6)
    if shown == "probabilities":  # the slopes of a Brier score sum to 0 too
        (bnn(X) - torch.eye(3)[Y]).square().mean().backward()
        torch.testing.assert_close(bnn.posterior().predict(X).mean, bnn(X), atol=1e-4, rtol=0)
    else:
        bnn(X[0])
        assert stepped(bnn).posterior().predict(X).probs.shape == (12, 3)


@pytest.mark.parametrize("family", ["gaussian", "low-rank"])
def test_a_tied_output_layer_trains_the_padding_row(family, tmp_path):
    model, tokens = Language(), torch.randint(7, (5, 3))
    bnn = pw.Variational(model, family=family, init_sigma=1e-7)
    for each in (plain := copy.deepcopy(model), bnn):
        cross_entropy(each(tokens), tokens[:, 0]).backward()
    expected = plain.embed.weight.grad
    assert expected[0].any()
    torch.testing.assert_close(bnn.model.embed.weight.grad, expected, atol=1e-4, rtol=0)
    torch.optim.SGD(bnn.parameters(), 0.1).step()
    bnn.posterior().save(tmp_path / "posterior")
    loaded = pw.load(tmp_path / "posterior", model)
    assert torch.equal(loaded.mean_model().head.weight[0], bnn.model.embed.weight[0])


def test_loading_other_frozen_weights_leaves_the_original_alone():
    model, other = mlp(4, 8, 3), mlp(4, 8, 3, seed=5)
    for each in (model, other):
        each[0].requires_grad_(False)
    bnn, before = pw.Variational(model), model(X)
    bnn.load_state_dict(copy.deepcopy(bnn.state_dict()))
    assert bnn.model[0].weight.data_ptr() == model[0].weight.data_ptr()
    bnn.load_state_dict(pw.Variational(other).state_dict())
    assert torch.equal(model(X), before)
    assert torch.equal(bnn.model(X), other(X))


def test_layers_that_change_after_wrapping_are_refused():
    model = mlp(4, 8, 3)
    model[0].requires_grad_(False)
    unfrozen, new_head, new_activation, other = (stepped(pw.Variational(model)) for _ in range(4))
    other.model = mlp(4, 8, 3)
    unfrozen.requires_grad_(True)
    new_head.model[2] = nn.Linear(8, 3)
    new_activation.model[1] = nn.GELU()
    for use in (
        lambda: unfrozen(X),
        lambda: new_head(X),
        lambda: other(X),
        new_activation.posterior,
    ):
        with pytest.raises(ModelError, match="first, and then"):
            use()


def test_a_weight_that_no_draw_can_reach_is_refused():
    class Listed(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.matrices = [self.weight]

        def forward(self, x):
            return x @ self.matrices[0].T + self.bias

    with pytest.raises(ModelError, match="'weight' through a plain list"):
        pw.Variational(Listed())(X)
    bnn = pw.Variational(mlp(4, 4, 4))
    assert bnn(bnn.model[0](X)).requires_grad  # what the caller does with the means is theirs


def test_the_posterior_has_the_settings_that_the_loop_changed():
    bnn = stepped(pw.Variational(nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU())))
    bnn.model[1].negative_slope = 0.5
    with bnn.mean_weights():
        torch.testing.assert_close(bnn.posterior().mean_model()(X), bnn(X))


def test_a_posterior_taken_in_inference_mode_predicts_outside_it():
    bnn = stepped(pw.Variational(nn.Sequential(nn.BatchNorm1d(4), mlp(4, 8, 3))))
    with torch.inference_mode():
        posterior = bnn.posterior()
    assert torch.equal(posterior.predict(X).probs, bnn.posterior().predict(X).probs)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.vmap], ids=["jacrev", "vmap"])
def test_torch_func_needs_a_held_draw(transform):
    bnn = pw.Variational(mlp(4, 8, 3), init_sigma=0.3)
    with pytest.raises(ModelError, match="one_draw"):
        transform(bnn)(X)
    with bnn.one_draw():
        jacobian = torch.autograd.functional.jacobian(bnn, X)
        expected = jacobian if transform is torch.func.jacrev else bnn(X)
        torch.testing.assert_close(transform(bnn.model)(X), expected)
