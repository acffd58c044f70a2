"""The prior that a network stays near its pretrained weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from priorwise._util.checks import number
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.priors.base import Density, Prior, normal

# Of a weight's size. Image filters have to move about ten times as far as the rest.
_SHARE, _FILTERS_SHARE = 0.035, 0.4
_SMALLEST_VECTOR = 0.02  # biases near 0 still need room to move


class Pretrained(Prior):
    """A Gaussian around each pretrained weight, whose sd is 3.5% of the size of a typical weight
    of its parameter, or 40% in image filters. `scale` gives every weight one sd instead, and
    `gain` multiplies every sd.

    `weights` is a model or its `state_dict()`. They are not copied, so change neither while the
    prior is in use. `fit` never does.
    """

    def __init__(
        self,
        weights: nn.Module | Mapping[str, Tensor],
        gain: float = 1.0,
        scale: float | None = None,
    ) -> None:
        if isinstance(weights, nn.Module):
            weights = dict(weights.named_parameters(remove_duplicate=False))
        if not isinstance(weights, Mapping):
            raise ObjectiveError(
                f"Pretrained takes a model or its state_dict(), not {type(weights).__name__}."
            )
        self._weights = {n: w.detach() for n, w in weights.items() if isinstance(w, Tensor)}
        self.gain = number("gain", gain, above=0)
        self.scale = None if scale is None else number("scale", scale, above=0)
        self._densities: dict[Site, Density] = {}  # autograd asks at every step

    def at(self, site: Site | None) -> Density:
        if site is None:
            raise ObjectiveError(
                "The pretrained prior differs from weight to weight, so it has no value outside a "
                "model. For one weight, use torch.distributions.Normal(its value, sd)."
            )
        if site not in self._densities:
            weight = self._weight(site)
            share = _FILTERS_SHARE if is_filters(weight) else _SHARE
            scale = self.scale or share * typical_size(weight, site)
            self._densities[site] = normal(weight, self.gain * scale)
        return self._densities[site]

    def _weight(self, site: Site) -> Tensor:
        weight = self._weights.get(site.name)
        if weight is None or weight.shape != site.shape or not weight.isfinite().all():
            raise ObjectiveError(
                f"The pretrained weights hold no finite {site.name!r} of shape {site.shape}. Give "
                "the prior only to the parameters that they cover: penalty={pattern: ...}."
            )
        return weight

    def __repr__(self) -> str:
        if self.scale:
            return f"Pretrained(scale={self.gain * self.scale:g})"
        return "Pretrained()" if self.gain == 1 else f"Pretrained(gain={self.gain:g})"


def is_filters(weight: Tensor) -> bool:
    return weight.ndim > 3


def typical_size(weight: Tensor, site: Site) -> float:
    """The root mean square of the median unit, which outlying and dead units cannot set."""
    sizes = unit_sizes(weight)
    size = float(sizes[sizes > 0].median()) if sizes.any() else 0.0
    if weight.ndim < 2:
        return max(size, _SMALLEST_VECTOR)
    return size or min(site.spread, _SMALLEST_VECTOR)


def unit_sizes(weight: Tensor) -> Tensor:
    """The root mean square of each row or filter, broadcasting to `weight`."""
    if weight.ndim < 2:
        return weight.abs()
    rows = weight.flatten(1)
    sizes = rows.norm(dim=1) / rows.shape[1] ** 0.5
    return sizes.view(-1, *[1] * (weight.ndim - 1))
