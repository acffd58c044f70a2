"""The covariance under a process:  (GGN / factor + J_c' K^-1 J_c + a weight prior's)^-1."""

import itertools

import torch
from torch import Tensor

from priorwise._util.devices import as_float64
from priorwise.curvature import Jacobians
from priorwise.curvature.exact import exact_part
from priorwise.curvature.rows import GaussNewton
from priorwise.data.batches import Batch
from priorwise.engine.function_space.context import Context, Quadratic
from priorwise.objective.spectral import Exact, SpectralCovariance

_LOG_WIDTHS = (-4.0, 4.0, 65)  # the decimal logarithms of the multiples of the prior's sds to try
_TOLERANCE = 2e-3  # the narrowest that does this well is taken, as the tamest beyond the context
_MOST_EIGENVALUE = 1e12  # beyond it, the least ones are rounding errors


def covariance_under(norm: Quadratic, data: GaussNewton, scale: Tensor) -> SpectralCovariance:
    """The covariance over the Jacobians' sites, whose prior sds are `scale`."""
    sites, wide = data.jacobians.sites, as_float64(scale)
    prior = norm.root(as_float64(data.jacobians.matrix(norm.batch)[1]) * wide)
    roots = (as_float64(each.dense(sites).flatten(0, 1)) * wide for each in data.roots())
    return SpectralCovariance(sites, wide, [exact_part(sites, itertools.chain([prior], roots))])


def with_matching_width(
    covariance: SpectralCovariance, jacobians: Jacobians, context: Context, x: Tensor, batch: Batch
) -> SpectralCovariance:
    """Widens or narrows the weight prior until the variances at other inputs are the process's.

    Too narrow a one would hold the network back from what the process allows. Too wide a one would
    let it swing between the context inputs. `x` and `batch` are the same inputs, in both forms.
    """
    (part,) = covariance.parts
    assert isinstance(part, Exact)
    eigenvalues, basis = part.eigenvalues.cpu(), part.basis
    output, jacobian = map(as_float64, jacobians.matrix(context.batch))
    own, at_x = map(as_float64, jacobians.matrix(batch))
    means, variances, weights = context.conditional(x, output)
    along = ((jacobian * covariance.scale) @ basis.vectors).cpu()
    carried = torch.tensordot(weights, along, 1).square()
    squares = basis.pooled(basis.coordinates(at_x * covariance.scale).square()).cpu()

    widths = torch.logspace(*_LOG_WIDTHS, dtype=torch.float64, device="cpu")
    widths = widths[(widths**2 * eigenvalues.max() <= _MOST_EIGENVALUE) | (widths == widths[0])]
    by_direction = 1 / (widths**-2 + eigenvalues[:, None])
    # The mean's own departure from the process is an error too.
    wanted = variances + carried @ by_direction[:-1, -1] + (own.to(x).view_as(means) - means) ** 2
    ratios = (wanted[..., None] / (squares @ by_direction)).clamp(1e-12, 1e12).nan_to_num(1.0)
    divergences = (ratios - ratios.log()).mean((0, 1))
    return covariance.rescaled(float(widths[divergences <= divergences.min() + _TOLERANCE][0]))
