"""The `Posterior` that users hold, and `load`.

`posterior.base` has all that a posterior does by itself. This module adds the methods that call on
later packages, which in turn take any `BasePosterior`.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from priorwise.posterior import files
from priorwise.posterior.base import BasePosterior

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from priorwise.compression import Compressed


class Posterior(BasePosterior):
    """A distribution over a model's weights. `fit` and `load` make one."""

    def prune(self, keep: float | None = None, data: Any = None, **options: Any) -> "Compressed":
        """A plain model with this share of the weights or neurons, and a report.

        With `data` it retrains as it prunes. `priorwise.compression.prune` lists the options.
        """
        from priorwise.compression import prune

        return prune(self, keep, data, **options)

    def quantize(self, bits: int | None = None, data: Any = None, **options: Any) -> "Compressed":
        """A plain model whose weights lie on grids of 2**bits points, and a report.

        With `data` it retrains first. `priorwise.compression.quantize` lists the options.
        """
        from priorwise.compression import quantize

        return quantize(self, bits, data, **options)

    def plot(self, prior: Any = None, *, names: str | Sequence[str] = "*") -> "Figure":
        """Each parameter's posterior against its prior, as `priorwise.plots.plot_layers`."""
        from priorwise.plots import plot_layers

        return plot_layers(self, prior, names=names)


def load(
    path: str | os.PathLike, model: nn.Module, *, loss: Any = None, family: Any = None
) -> Posterior:
    """Opens a saved posterior for a model of the same architecture, on that model's device.

    The file holds no code, so a `loss` or `family` of your own must be passed again.
    """
    return Posterior(files.read(path, model, loss, family))
