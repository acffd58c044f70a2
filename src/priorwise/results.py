"""The `Posterior` that users hold, and `load`.

`posterior.base` has all that a posterior does by itself. This module adds the methods that call on
later packages, which in turn take any `BasePosterior`.
"""

import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from priorwise._util.checks import count
from priorwise._util.pickling import reduced
from priorwise.errors import FileError
from priorwise.migrations.posterior import upgrade_pickled_posterior
from priorwise.models.replica import without_ddp
from priorwise.posterior import files
from priorwise.posterior.base import BasePosterior
from priorwise.posterior.contents import Contents

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from priorwise.compression import Compressed

# The attributes that follow from the contents. Any others are the user's, and are pickled too.
_DERIVED = (
    "contents",
    "blocks",
    "loss",
    "record",
    "learned",
    "mean",
    "std",
    "diagnostics",
    "_predictor",
)


class Posterior(BasePosterior):
    """A distribution over a model's weights. `fit` and `load` make one.

    >>> import torch, priorwise as pw
    >>> x = torch.linspace(-1, 1, 50)[:, None]
    >>> posterior = pw.fit(nn.Linear(1, 1), (x, 2 * x), loss=pw.losses.Gaussian(0.1), epochs=300)
    >>> round(posterior.predict(torch.ones(1, 1)).mean.item(), 1)
    2.0
    """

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

    def to_botorch(self, samples: int = 64) -> Any:
        """A BoTorch model for its acquisition functions. It takes and gives the user's units.

        The joint covariance is exact for a linearised posterior, and otherwise that of `samples`
        fixed draws, or of all the particles.
        """
        if importlib.util.find_spec("botorch") is None:
            raise ImportError("This needs BoTorch. Install priorwise's `botorch` extra.")
        from priorwise.posterior.botorch import BotorchModel

        return BotorchModel(self, max(count("samples", samples), self.members or 1))

    def plot(self, prior: Any = None, *, names: str | Sequence[str] = "*") -> "Figure":
        """Each parameter's posterior against its prior, as `priorwise.plots.plot_layers`."""
        from priorwise.plots import plot_layers

        return plot_layers(self, prior, names=names)

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_frozen()
        state = {
            "version": files.FORMAT_VERSION,
            "contents": self.contents.to_state(),
            "attributes": {k: v for k, v in vars(self).items() if k not in _DERIVED},
        }
        return reduced(self, "priorwise", state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_pickled_posterior(state)
        if state["version"] > files.FORMAT_VERSION:
            raise FileError(
                f"This pickled posterior has format version {state['version']}, and this "
                f"priorwise reads up to {files.FORMAT_VERSION}. Upgrade priorwise."
            )
        self._hold(Contents.from_state(state["contents"]))
        vars(self).update(state["attributes"])


def load(
    path: str | os.PathLike, model: nn.Module, *, loss: Any = None, family: Any = None
) -> Posterior:
    """Opens a saved posterior for a model of the same architecture, on that model's device.

    The file holds no code, so a `loss` or `family` of your own must be passed again.
    """
    return Posterior(files.read(path, without_ddp(model), loss, family))
