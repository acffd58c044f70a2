"""Images with their channels last in memory, which wide convolutions on a CPU prefer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.models.precision import Precision
from priorwise.models.replica import forward, replicate

_FEWEST_CHANNELS = 16  # one vector register
_TRIAL_ROWS = 4


def channels_last(batch: Batch) -> Batch:
    """Torch's layers keep their input's layout, so the weights can stay as they are."""

    def turned(x: Tensor) -> Tensor:
        return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x

    kwargs = {key: turned(x) for key, x in batch.kwargs.items()}
    return batch._replace(args=tuple(map(turned, batch.args)), kwargs=kwargs)


def suits_channels_last(model: nn.Module, weights: Mapping[str, Tensor], batch: Batch) -> bool:
    """Whether it would gain, and a trial shows that it does not mind, as `view` would."""
    widths = [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    if not widths or widths[0] < _FEWEST_CHANNELS or batch.rows < 2:
        return False
    replica, precision = replicate(model, weights), Precision.of(model)

    def output(turned: bool) -> Tensor:
        few = batch.map(lambda tensor: tensor[:_TRIAL_ROWS].clone())
        return forward(replica, channels_last(few) if turned else few, precision)

    try:
        with torch.random.fork_rng([]):
            output(True).sum().backward()
            replica.eval()
            with torch.no_grad():
                return torch.allclose(output(True), output(False), rtol=1e-3, atol=1e-4)
    except Exception:
        return False
