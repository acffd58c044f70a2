"""The kernels: the JIT's functions and random numbers, and both back ends on separate tensors."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import priorwise as pw
from priorwise.formulas import program
from priorwise.kernels import WIDTH, JitKernel, KernelSpec, Segments
from priorwise.kernels.jit import JitListKernel
from priorwise.kernels.torch_ops import TorchListKernel
from priorwise.objective.families.mean_field import inside_unit

FUNCTIONS = "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh asinh atan erf erfc sigmoid abs"


def jitted(function, x):
    x = x.view(1, -1, WIDTH)
    y = torch.zeros_like(x)
    spec = KernelSpec(lambda ops, _, values: {"y": function(ops, values["x"])}, ("x", "y"))
    JitKernel(spec, [x, y])(0)
    return y.flatten()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*FUNCTIONS.split(), "sign"])
def test_functions_match_torch(name, dtype):
    periodic = name in ("sin", "cos", "tan")
    sizes = torch.logspace(-12, 1 if periodic else 12, 1022, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0.0, torch.nan, 1.0, -1.0])])
    exact = getattr(torch, name)(x.double()).to(dtype)
    own = jitted(lambda ops, x: getattr(ops, name)(x), x)
    if name == "sign":
        exact[x.isnan()] = torch.nan
    tolerance = 1e-5 if dtype == torch.float32 else 1e-11
    floor = tolerance / 100 if periodic else 1e-30
    torch.testing.assert_close(own, exact, rtol=tolerance, atol=floor, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_match_scipy(dtype):
    x = torch.logspace(-8, 2.5, 256, dtype=dtype)
    wide, close = x.double().numpy(), {"rel": 1e-4 if dtype == torch.float32 else 1e-10}
    for n in (1, 2):
        own = jitted(lambda ops, x, n=n: ops.scaled_expint(n, x), x)
        assert own.numpy() == pytest.approx(np.exp(wide) * special.expn(n, wide), **close)
    own = jitted(lambda ops, x: ops.log_erfc(x), x - 3)
    assert own.numpy() == pytest.approx(special.log_ndtr((3 - wide) * 2**0.5) + np.log(2), **close)


@pytest.mark.parametrize("exponent", [0.3, -1.7, 101.0])
def test_powers_match_torch(exponent):
    x = torch.linspace(-1.5, 1.5, 64)
    own = jitted(lambda ops, x: ops.pow(x, exponent), x)
    torch.testing.assert_close(own, x**exponent, rtol=1e-4, atol=1e-30, equal_nan=True)


def noise(family, members=1, rows=2**14, keys=(0,)):
    """By key, stream, member and weight."""
    formulas = program(*family.noise_formulas)
    streams = {name: torch.zeros(members, rows, WIDTH) for name in "ab"}

    def draw(ops, uniform, now):
        inputs = ({u: inside_unit(ops, uniform()) for u in formulas.inputs} for _ in now)
        return {name: formulas(ops, own)[0] for name, own in zip(now, inputs, strict=True)}

    kernel, results = JitKernel(KernelSpec(draw, tuple(streams)), list(streams.values())), []
    for key in keys:
        kernel(key)
        results.append(torch.stack(list(streams.values())).flatten(2))
    return torch.stack(results).double().numpy()


@pytest.mark.parametrize(
    ("family", "twin"),
    [
        (pw.families.Gaussian(), stats.norm()),
        (pw.families.Laplace(), stats.laplace()),
        (pw.families.Logistic(), stats.logistic()),
        (pw.families.Uniform(), stats.uniform(-1, 2)),
        (pw.families.Gumbel(), stats.gumbel_r(-np.euler_gamma)),
        (pw.families.StudentT(4.5), stats.t(4.5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_noise_has_the_familys_distribution(family, twin):
    assert stats.kstest(noise(family).ravel(), twin.cdf).pvalue > 1e-3


def test_gaussian_tails():
    z = noise(pw.families.Gaussian(), keys=range(24)).ravel()
    for threshold in (3, 4, 4.5):
        for side in (z, -z):
            beyond = int((side > threshold).sum())
            assert stats.binomtest(beyond, len(z), stats.norm.sf(threshold)).pvalue > 1e-3


@pytest.mark.parametrize("power", [1, 2])
def test_noise_is_independent_across_weights_steps_draws_and_members(power):
    z = noise(pw.families.Gaussian(), members=3, rows=2**12, keys=range(3)) ** power
    z = (z - z.mean()) / z.std()
    series = z.reshape(-1, z.shape[-1])
    spectra = np.fft.rfft(series)
    # Every pair at every lag, so that no stream can be a shifted copy of another.
    correlations = np.fft.irfft(spectra[:, None] * spectra.conj()) / z.shape[-1] ** 0.5
    correlations[range(len(series)), range(len(series)), 0] = 0
    assert np.abs(correlations).max() < 6.5
    assert correlations.std() == pytest.approx(1, abs=0.01)


def test_noise_is_the_same_on_any_number_of_threads():
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(noise(pw.families.Gaussian(), members=3, rows=1001))
    finally:
        torch.set_num_threads(threads)
    assert results[0].all()
    assert all(np.array_equal(results[0], other) for other in results[1:])


def scaled(ops, uniform, values):
    y = values["factor"] * values["scale"] * values["x"] + values["b"]
    return {"y": y, "square": y * y}


SCALED = KernelSpec(scaled, ("x", "b"), ("y",), ("scale",), summed="square")


@pytest.mark.parametrize("kernel", [JitListKernel, TorchListKernel])
def test_separate_tensors_of_any_size_get_their_own_settings(kernel):
    shapes, rows = [(1,), (63,), (8, 8), (0,), (65, 3), (2**18 + 1,)], [2, 0, 1, 1, 0, 2]
    xs, bs = ([torch.randn(shape, dtype=torch.float64) for shape in shapes] for _ in "xb")
    table = torch.tensor([[2.0], [-3.0], [5.0]], dtype=torch.float64)
    segments = Segments(list(range(6)), rows, torch.float64)
    *ys, total = kernel(SCALED, segments)(xs + bs, table, 0.5, 0)
    expected = [0.5 * table[row, 0] * x + b for row, x, b in zip(rows, xs, bs, strict=True)]
    torch.testing.assert_close(ys, expected)
    torch.testing.assert_close(total, sum(y.square().sum() for y in expected))


@pytest.mark.parametrize(("size", "row"), [(4, 0), (5, 1)])
def test_the_jit_refuses_to_read_past_a_tensor(size, row):
    kernel = JitListKernel(SCALED, Segments([0], [row], torch.float32))
    with pytest.raises(RuntimeError, match="resized"):
        kernel([torch.ones(5), torch.ones(size)], torch.ones(1, 1), 1.0, 0)


def test_the_jit_follows_tensors_that_change_between_calls():
    kernel = JitListKernel(SCALED, Segments([0], [0], torch.float32))
    x, b, table = torch.zeros(3), torch.zeros(3), torch.ones(1, 1)
    for new in (torch.randn(3), torch.randn(70, 2), torch.randn(2, 70).T, torch.randn(9).double()):
        x.data, b.data = new, 2 * new
        torch.testing.assert_close(kernel([x, b], table, 1.0, 0)[0], 3 * new.float())
    x.data, b.data = torch.ones(3), torch.ones(3)
    b.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        kernel([x, b], table, 1.0, 0)
