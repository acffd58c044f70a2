"""A saved posterior: a safetensors file with a versioned JSON header.

It holds no code, so the header describes the model, to tell whether it is given the same again.

The tensors of version 3 are:

- `mu/NAME`, `sigma/NAME`: a parameter's `mu` and `sigma`, in its own shape. Dirac has no `sigma`.
- `extra/BLOCK/cholesky`: for a full covariance: scale its rows to length 1 to get the Cholesky
  factor of the correlations.
- `extra/BLOCK/loadings`: for low rank: the correlations are I + LLᵀ, scaled to a unit diagonal.
- `extra/BLOCK/scale`: for a linearised Gaussian: the prior's sds S. The covariance is
  S (I + G)⁻¹ S.
- `extra/BLOCK/basis`, `extra/BLOCK/eigenvalues`: an exact G: its eigenvectors as columns, and
  their eigenvalues followed by a 0.
- `extra/BLOCK/NAME/outputs`, `/inputs`, `/eigenvalues`, `/layout`: a layer's block of G: each
  side's directions, an eigenvalue for each pair with the remainders last, and the index of its
  bias (or -1) and whether it is transposed. With `/eigenvalues` alone, a diagonal.
- `buffer/NAME`: the model's persistent buffers. A complex one has a last axis of two parts, and a
  sparse one its positions in `buffer/NAME#indices`.
- `member_buffer/NAME`: in an ensemble, the buffers that differ between members.
- `trace/NAME`: Langevin particles' paths, as (particle, record, ...).
- `calibration/scores`: after `calibrate`: the held-out scores in float64, sorted by group, target
  and size.
- `learned/NAME`: the loss's own parameters, such as `log_noise`.

The metadata key `checksum` is a CRC-32 of the other metadata and of all the tensors. `layouts`
marks the sparse and complex tensors, and `priorwise` holds JSON with these keys:

- `version`: 3.
- `model`: `shapes` of parameters and buffers, `layers`' types, and the CRC-32 of each `frozen`
  parameter as float32, and once `rounded` to bfloat16.
- `behaviour`: a sketch of the `inputs`, up to 64 `outputs` for them, and the dtype's `rounding`;
  or null.
- `members`: an ensemble's size, which is then the first axis of `mu`, `sigma` and `extra`;
  otherwise null.
- `blocks`: for each block, its `family` and its `sites`: each parameter's `name`, `shape`, fan-in
  `centre` and `spread`, and whether it is `positive` or `pretrained`.
- `loss`: like a family, `{"type": ..., "settings": {...}}`, or `{"custom": ...}` for your own
  class.
- `calibration`: if there is one: its `groups`, the `counts` of scores by group and target, `by`,
  `joint` and `samples`.
- `units`: null, or the `shift` and `scale` of the `inputs` and the `target`, and their `folds`
  into the weights. `mu` and `sigma` are for the standardised data.
- `record`: the `penalty` as text, `factor`, `rows`, `epochs`, `seed`, `target_axes`, `inputs`,
  `batching`, `columns`, `best_epoch`, `history`, `ending`, `elbo`, `method`, `divergent`,
  `beats_constant` and `input_sketch`.

Versions 1 and 2 have no checksum and no `behaviour`, and version 1's sites have no `pretrained`.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util import archive
from priorwise.errors import FileError, PriorwiseError
from priorwise.migrations.posterior import upgrade_header
from priorwise.models.precision import at_least_float32
from priorwise.models.replica import replicate
from priorwise.models.units import Units
from priorwise.objective import families, losses
from priorwise.objective.block import Block, Site
from priorwise.objective.families import as_family
from priorwise.objective.losses import as_loss
from priorwise.objective.settings import Unavailable, describe, rebuild
from priorwise.posterior import moments
from priorwise.posterior.conformal import Calibration
from priorwise.posterior.contents import Contents, Record
from priorwise.posterior.identity import (
    behaviour,
    behaviour_difference,
    layer_difference,
    model_difference,
    model_identity,
    saved_buffers,
)

FORMAT_VERSION = 3
_FORMAT = archive.Format(
    "priorwise",
    FORMAT_VERSION,
    checked_since=3,
    if_absent="no posterior. Give a file from Posterior.save.",
)


def write(path: str | os.PathLike, saved: Contents) -> None:
    """Saves a posterior, atomically."""
    _FORMAT.write(path, _to_state(saved))


def encode(saved: Contents) -> bytes:
    """What `write` would put in the file."""
    return _FORMAT.encode(_to_state(saved))


def _to_state(saved: Contents) -> archive.Archive:
    """The file's tensors and its header."""
    tensors = {f"buffer/{name}": value for name, value in saved_buffers(saved.model).items()}
    tensors |= {f"learned/{name}": value for name, value in saved.learned.items()}
    tensors |= {f"member_buffer/{name}": value for name, value in saved.member_buffers.items()}
    tensors |= {f"trace/{name}": value for name, value in saved.trace.items()}
    for index, q in enumerate(saved.blocks):
        tensors |= {f"extra/{index}/{name}": value for name, value in q.extras.items()}
        for site, mu, sigma in q.by_site():
            tensors[f"mu/{site.name}"] = mu
            if q.family.marginal.has_scale:
                tensors[f"sigma/{site.name}"] = sigma
    trained = {site.name for q in saved.blocks for site in q.sites}
    header = {
        "model": model_identity(saved.model, trained),
        "behaviour": behaviour(saved.model, _typical_weights(saved), saved.record.input_sketch),
        "members": saved.members,
        "blocks": [
            {"family": describe(q.family, families), "sites": [*map(_site_to_state, q.sites)]}
            for q in saved.blocks
        ],
        "loss": describe(saved.loss, losses),
        "record": saved.record.to_state(),
        "units": saved.units.to_state(),
    }
    if saved.calibration:
        calibration = saved.calibration.to_plain_state()
        tensors["calibration/scores"] = calibration.pop("scores")
        return archive.Archive({**header, "calibration": calibration}, tensors)
    return archive.Archive(header, tensors)


def _typical_weights(saved: Contents) -> dict[str, Tensor]:
    """The mean weights, or in an ensemble those of the first member."""
    blocks = [q.member(0) if saved.members else q for q in saved.blocks]
    return {name: mean for q in blocks for name, mean in q.split(moments.mean(q)).items()}


def read(path: str | os.PathLike, model: nn.Module, loss: Any, family: Any) -> Contents:
    """Opens a saved posterior for this model. `loss` and `family` stand in for custom ones."""
    if not isinstance(model, nn.Module):
        raise FileError("load takes a path and then the model, built as it was for the fit.")
    with _explaining(path):
        return _from_state(path, _FORMAT.read(path), model, loss, family)


def decode(
    content: bytes, path: str | os.PathLike, model: nn.Module, loss: Any = None, family: Any = None
) -> Contents:
    """The inverse of `encode`. Errors name `path` as the place that the bytes came from."""
    with _explaining(path):
        return _from_state(path, _FORMAT.decode(content, path), model, loss, family)


@contextlib.contextmanager
def _explaining(path: str | os.PathLike) -> Iterator[None]:
    with archive.explaining(path, "posterior", "save the posterior", clear=PriorwiseError):
        try:
            yield
        except Unavailable as error:
            raise FileError(
                f"{path} was fitted with your own {error}, and files hold no code. "
                "Pass it again: pw.load(path, model, loss=...) or family=..."
            ) from None


def _refuse_another_model(path: str | os.PathLike, problem: str | None) -> None:
    if problem:
        raise FileError(
            f"{path} is for another model: {problem}. Build the model as it was for the fit."
        )


def _from_state(
    path: str | os.PathLike, state: archive.Archive, model: nn.Module, loss: Any, family: Any
) -> Contents:
    """The inverse of `_to_state`, on the model's device and in at least float32."""
    header, tensors = upgrade_header(state.header), state.tensors
    trained = [site["name"] for block in header["blocks"] for site in block["sites"]]
    identity = model_identity(model, set(trained))
    _refuse_another_model(path, model_difference(header["model"], identity))
    like = at_least_float32(model.get_parameter(trained[0]).new_empty(0))

    def under(prefix: str, copy: bool = True) -> dict[str, Tensor]:
        """The tensors with this prefix. They map the file, so all must be copied in the end."""
        found = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        if not all(tensor.isfinite().all() for tensor in found.values()):
            raise ValueError(f"{prefix} holds values that are not finite")
        return {
            n: t.to(like if t.is_floating_point() else like.device, copy=copy)
            for n, t in found.items()
        }

    members = () if header["members"] is None else (header["members"],)
    mu, sigma, blocks = under("mu/", copy=False), under("sigma/", copy=False), []
    for index, block in enumerate(header["blocks"]):
        is_custom = family is not None and "custom" in block["family"]
        kind = as_family(family) if is_custom else rebuild(block["family"], families)
        sites = tuple(map(_site_from_state, block["sites"]))
        means = _joined(mu, sites, members)
        if kind.marginal.has_scale:
            scales = _joined(sigma, sites, members)
        else:
            scales = torch.zeros_like(means)
        blocks.append(Block(kind, sites, means, scales, under(f"extra/{index}/")))

    contents = Contents(
        model=_with_buffers(model, tensors),
        blocks=blocks,
        loss=rebuild(header["loss"], losses) if loss is None else as_loss(loss),
        learned=under("learned/"),
        record=Record.from_state(header["record"]),
        member_buffers=under("member_buffer/"),
        trace=under("trace/"),
        units=Units.from_state(header.get("units")),
        calibration=_calibration(header, tensors),
    )
    if saved := header["behaviour"]:
        problem = behaviour_difference(saved, contents.model, _typical_weights(contents))
    else:
        problem = layer_difference(header["model"], model)
    _refuse_another_model(path, problem)
    return contents


def _calibration(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Calibration | None:
    state = header.get("calibration")
    return state and Calibration.from_state({**state, "scores": tensors["calibration/scores"]})


def _with_buffers(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A replica that has the file's buffers. A sparse one may have other entries than before."""
    sparse = {
        name: tensors[f"buffer/{name}"].to(buffer.device, buffer.dtype)
        for name, buffer in saved_buffers(model).items()
        if buffer.layout != torch.strided
    }
    replica = replicate(model, sparse)
    for name, buffer in saved_buffers(replica).items():
        if name not in sparse:
            buffer.copy_(tensors[f"buffer/{name}"])
    return replica


def _site_to_state(site: Site) -> dict[str, Any]:
    return {
        "name": site.name,
        "shape": list(site.shape),
        "centre": site.centre,
        "spread": site.spread,
        "positive": site.positive,
        "pretrained": site.pretrained,
    }


def _site_from_state(state: Mapping[str, Any]) -> Site:
    return Site(
        name=state["name"],
        shape=tuple(state["shape"]),
        centre=state["centre"],
        spread=state["spread"],
        positive=state["positive"],
        pretrained=state["pretrained"],
    )


def _joined(tensors: Mapping[str, Tensor], sites: Sequence[Site], members: tuple) -> Tensor:
    return torch.cat([tensors[site.name].view(*members, site.size) for site in sites], -1)
