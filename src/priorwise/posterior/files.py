"""A saved posterior: a safetensors file with a versioned JSON header, as in docs/files.md.

It holds no code, so the header describes the model, to tell whether it is given the same again.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from priorwise._util import archive
from priorwise.errors import FileError, PriorwiseError
from priorwise.migrations.posterior import upgrade_header
from priorwise.models.precision import at_least_float32
from priorwise.models.replica import replicate
from priorwise.objective import families, losses
from priorwise.objective.block import Block, Site
from priorwise.objective.families import as_family
from priorwise.objective.losses import as_loss
from priorwise.objective.settings import Unavailable, describe, rebuild
from priorwise.posterior.contents import Contents, Record

FORMAT_VERSION = 2
_HEADER = "priorwise"


def write(path: str | os.PathLike, saved: Contents) -> None:
    """Saves a posterior, atomically."""
    tensors, header = _to_state(saved)
    archive.write(path, tensors, _HEADER, header)


def encode(saved: Contents) -> bytes:
    """What `write` would put in the file."""
    tensors, header = _to_state(saved)
    return safetensors.torch.save(tensors, {_HEADER: json.dumps(header)})


def _to_state(saved: Contents) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The file's tensors and its header."""
    tensors = {f"buffer/{name}": value for name, value in _saved_buffers(saved.model).items()}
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
        "version": FORMAT_VERSION,
        "model": model_identity(saved.model, trained),
        "members": saved.members,
        "blocks": [
            {"family": describe(q.family, families), "sites": [*map(_site_to_state, q.sites)]}
            for q in saved.blocks
        ],
        "loss": describe(saved.loss, losses),
        "record": saved.record.to_state(),
    }
    # Means and scales are written from where they lie. The rest might overlap, which is refused.
    tensors = {
        name: t.detach().to("cpu", copy=not name.startswith(("mu/", "sigma/"))).contiguous()
        for name, t in tensors.items()
    }
    return tensors, header


def read(path: str | os.PathLike, model: nn.Module, loss: Any, family: Any) -> Contents:
    """Opens a saved posterior for this model. `loss` and `family` stand in for custom ones."""
    if not isinstance(model, nn.Module):
        raise FileError("load takes a path and then the model, built as it was for the fit.")
    with _explaining(path):
        with safetensors.safe_open(os.path.expanduser(path), framework="pt") as file:
            header = _header(path, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _from_state(path, header, tensors, model, loss, family)


def decode(
    content: bytes, path: str | os.PathLike, model: nn.Module, loss: Any = None, family: Any = None
) -> Contents:
    """The inverse of `encode`. Errors name `path` as the place that the bytes came from."""
    with _explaining(path):
        tensors = safetensors.torch.load(content)
        # From memory the library gives no metadata, but it has just checked this header.
        index = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = _header(path, index.get("__metadata__") or {})
        return _from_state(path, header, tensors, model, loss, family)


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


def _header(path: str | os.PathLike, metadata: dict[str, str]) -> dict[str, Any]:
    if _HEADER not in metadata:
        raise FileError(f"{path} holds tensors but no posterior. Give a file from Posterior.save.")
    return upgrade_header(archive.read_header(path, metadata[_HEADER], FORMAT_VERSION))


def _from_state(
    path: str | os.PathLike,
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    model: nn.Module,
    loss: Any,
    family: Any,
) -> Contents:
    """The inverse of `_to_state`, on the model's device and in at least float32."""
    trained = [site["name"] for block in header["blocks"] for site in block["sites"]]
    if problem := model_difference(header["model"], model_identity(model, set(trained))):
        raise FileError(
            f"{path} is for another model: {problem}. Build the model as it was for the fit."
        )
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

    replica = replicate(model, {})
    for name, buffer in _saved_buffers(replica).items():
        buffer.copy_(tensors[f"buffer/{name}"])
    return Contents(
        model=replica,
        blocks=blocks,
        loss=rebuild(header["loss"], losses) if loss is None else as_loss(loss),
        learned=under("learned/"),
        record=Record.from_state(header["record"]),
        member_buffers=under("member_buffer/"),
        trace=under("trace/"),
    )


def _site_to_state(site: Site) -> dict[str, Any]:
    return {
        "name": site.name,
        "shape": list(site.shape),
        "centre": site.centre,
        "spread": site.spread,
        "positive": site.positive,
        "gain": site.gain,
        "pretrained": site.pretrained,
    }


def _site_from_state(state: Mapping[str, Any]) -> Site:
    return Site(
        name=state["name"],
        shape=tuple(state["shape"]),
        centre=state["centre"],
        spread=state["spread"],
        positive=state["positive"],
        gain=state["gain"],
        pretrained=state["pretrained"],
    )


def _joined(tensors: Mapping[str, Tensor], sites: Sequence[Site], members: tuple) -> Tensor:
    return torch.cat([tensors[site.name].view(*members, site.size) for site in sites], -1)


def model_identity(model: nn.Module, trained: Collection[str]) -> dict[str, Any]:
    """What predictions depend on besides the saved tensors, as plain data."""
    parameters = dict(model.named_parameters())
    tensors = parameters | _saved_buffers(model)
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        "frozen": {name: _checksum(p) for name, p in parameters.items() if name not in trained},
        # Users rename their classes, so only torch's layers are compared.
        "layers": {
            name: type(module).__name__
            for name, module in model.named_modules()
            if type(module).__module__.startswith("torch.nn.modules.")
        },
    }


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    persistent = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _checksum(tensor: Tensor) -> int:
    # As float32, so that a model moved to float64 is still the same model.
    return zlib.crc32(tensor.detach().to("cpu", torch.float32).contiguous().view(-1).numpy().data)


def model_difference(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """The first way in which the `given` model's identity differs from the saved one, if any."""
    for name, shape in saved["shapes"].items():
        if name not in given["shapes"]:
            return f"the file has {name!r}, which this model lacks"
        if given["shapes"][name] != shape:
            here = tuple(given["shapes"][name])
            return f"{name!r} has shape {tuple(shape)} in the file but {here} in this model"
    for name in given["shapes"].keys() - saved["shapes"].keys():
        return f"this model has {name!r}, which the file lacks"
    for name, kind in saved["layers"].items():
        if given["layers"].get(name, kind) != kind:
            return f"layer {name!r} was a {kind} but here is a {given['layers'][name]}"
    for name, checksum in saved["frozen"].items():
        if given["frozen"][name] != checksum:
            return f"the frozen parameter {name!r}, which files do not hold, has other values"
    return None
