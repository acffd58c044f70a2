"""The fan-in prior of each parameter: the centre and sd that would suit its initialisation."""

import math

from torch import Tensor, nn

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORM_SCALE_SD = 0.5


def fan_in_priors(model: nn.Module) -> dict[str, tuple[float, float]]:
    """The centre and sd for each parameter. Of tied layers' priors, the narrowest holds."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    priors: dict[str, tuple[float, float]] = {}
    for module in model.modules():
        for role, parameter in module.named_parameters(recurse=False):
            if parameter.numel():
                name, prior = names[id(parameter)], _prior(module, role, parameter)
                priors[name] = min(prior, priors.get(name, prior), key=lambda pair: pair[1])
    return priors


def _prior(module: nn.Module, role: str, parameter: Tensor) -> tuple[float, float]:
    kind = getattr(module, "original_name", type(module).__name__)  # TorchScript renames classes
    if "Norm" in kind and role in ("weight", "scale", "gamma"):
        # A few layers hold their scale as an offset from 1, or start a branch switched off.
        return (1.0 if parameter.any() else 0.0), _NORM_SCALE_SD
    is_matrix = parameter.ndim > 1 and ("weight" in role or role.startswith("original"))
    if not is_matrix or kind.startswith("Embedding"):  # an embedding's input is one-hot
        return 0.0, 1.0
    fan_in = float(math.prod(parameter.shape[1:]))
    if isinstance(module, _TRANSPOSED):
        taps = math.prod(module.kernel_size) / math.prod(module.stride)
        fan_in = max(taps, 1.0) * module.in_channels / module.groups
    elif kind == "Conv1D":  # GPT-2's dense layer, stored as (in, out)
        fan_in = parameter.shape[0]
    return 0.0, fan_in**-0.5
