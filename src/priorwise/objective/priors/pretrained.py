"""The prior that a network stays near its pretrained weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.checks import number
from priorwise.objective.priors.base import Density, Prior, normal

_SHARE = 0.2
_SMALLEST_VECTOR = 0.02  # biases near 0 still need room to move


class Pretrained(Prior):
    """N(w, (share * size)**2) on a weight whose pretrained value is w, where `size` is that of a
    typical weight of the same parameter. `scale` gives every weight one sd instead.

    `weights` is a model or its `state_dict()`. They are not copied, so change neither while the
    prior is in use. `fit` never does.
    """

    def __init__(
        self,
        weights: nn.Module | Mapping[str, Tensor],
        share: float = _SHARE,
        scale: float | None = None,
    ) -> None:
        if isinstance(weights, nn.Module):
            weights = dict(weights.named_parameters(remove_duplicate=False))
        if not isinstance(weights, Mapping):
            raise ObjectiveError(
                f"Pretrained takes a model or its state_dict(), not {type(weights).__name__}."
            )
        self._weights = {n: w.detach() for n, w in weights.items() if isinstance(w, Tensor)}
        self.share = number("share", share, above=0)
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
            scale = self.scale or self.share * typical_size(weight, site)
            self._densities[site] = normal(weight, scale)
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
            return f"Pretrained(scale={self.scale:g})"
        return "Pretrained()" if self.share == _SHARE else f"Pretrained(share={self.share:g})"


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
