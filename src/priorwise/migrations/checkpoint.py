"""Earlier releases' checkpoints.

Version 1 lacks the step sizes' units. Versions 1 and 2 keep the state of what are now hooks in
places of their own, and describe layers in torch's words, which change between its versions.
"""

import ast
import contextlib
from typing import Any

from torch import Tensor

WIDENS = "widening of the last layer"  # in the fingerprint of a job that an earlier release began


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """A header of any version, with today's fingerprint and layout of the state."""
    version, state = header["version"], header["state"]
    if version == 1:  # its checksum took in the last bits, which quadrature can move
        header["fingerprint"].pop("prior's values", None)
    if version <= 2 and (layers := header["fingerprint"].get("layers")):
        header["fingerprint"]["layers"] = {name: _settings(text) for name, text in layers.items()}
    if version <= 2:
        header["family"] = "gaussian"  # if the fit is given none
    if version <= 2 and state is not None:
        header["fingerprint"][WIDENS] = True
        shared = {"trace": state.pop("trace"), "automatic_factor": state.pop("tuner")}
        for rank in state["ranks"]:
            if "step" in rank:
                rank["hooks"] = _hooks_within(rank["step"]) | shared
                for group in rank["step"]["groups"] if version == 1 else ():
                    if isinstance(group, dict):
                        group["unit"] = None  # today's are kept
    return header


def _settings(text: str) -> dict[str, Any]:
    """The settings that a layer's `extra_repr` gave by name. The text is parsed, and never run."""
    settings = {}
    with contextlib.suppress(SyntaxError):
        for keyword in getattr(ast.parse(f"layer({text})", mode="eval").body, "keywords", ()):
            with contextlib.suppress(ValueError):
                value = ast.literal_eval(keyword.value)
                settings[keyword.arg] = list(value) if isinstance(value, tuple) else value
    return settings


def _hooks_within(step: dict[str, Any]) -> dict[str, Any]:
    """Takes the hooks' states out of a step's."""
    groups = len(step["groups"])
    step["factors"], *tensors = step.pop("tensors")
    step["weights"] = tensors[:groups]
    return {"control_variates": tensors[groups:], "averaging": step.pop("average")}


def last_layer_widening(
    targets: Tensor, matrices: list[str], fine_tuning: bool
) -> dict[str, float]:
    """How much versions 1 and 2 widened the fan-in prior for large targets, by parameter."""
    size = _upper_quartile(targets.float().abs())
    matrices = [name for name in matrices if name.endswith("weight")]
    if size <= (2 if fine_tuning else 5) or not matrices:
        return {}
    spread = max(1.0, _upper_quartile((targets - targets.float().median(0).values).abs()))
    return {matrices[-1]: spread, matrices[-1].removesuffix("weight") + "bias": size}


def _upper_quartile(values: Tensor) -> float:
    return float(values.flatten().kthvalue(1 + 3 * (values.numel() - 1) // 4).values)
