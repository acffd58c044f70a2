"""The file format: safetensors, with a versioned JSON header. See docs/files.md."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from priorwise._util import archive
from priorwise.errors import FileError, PriorwiseError
from priorwise.models.precision import at_least_float32
from priorwise.models.replica import replicate
from priorwise.objective import families, losses
from priorwise.objective.block import Block, Site
from priorwise.objective.families.choice import as_family
from priorwise.objective.losses.choice import as_loss
from priorwise.objective.settings import Unavailable, describe, rebuild
from priorwise.posterior.contents import Contents
from priorwise.posterior.identity import difference, identity, saved_buffers
from priorwise.posterior.record import Epoch, Record

FORMAT_VERSION = 2
_HEADER = "priorwise"


def write(path: str | os.PathLike, saved: Contents) -> None:
    tensors, header = _taken_apart(saved)
    archive.write(path, tensors, _HEADER, header)


def encode(saved: Contents) -> bytes:
    """What `write` would put in the file."""
    tensors, header = _taken_apart(saved)
    return safetensors.torch.save(tensors, {_HEADER: json.dumps(header)})


def _taken_apart(saved: Contents) -> tuple[dict[str, Tensor], dict[str, Any]]:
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
    header = {
        "version": FORMAT_VERSION,
        "model": identity(saved.model, {site.name for q in saved.blocks for site in q.sites}),
        "members": saved.members,
        "blocks": [
            {"family": describe(q.family, families), "sites": [*map(dataclasses.asdict, q.sites)]}
            for q in saved.blocks
        ],
        "loss": describe(saved.loss, losses),
        "record": dataclasses.asdict(saved.record),
    }
    # Means and scales are written from where they lie. The rest might overlap, which is refused.
    own = {
        name: t.detach().to("cpu", copy=not name.startswith(("mu/", "sigma/"))).contiguous()
        for name, t in tensors.items()
    }
    return own, header


def read(path: str | os.PathLike, model: nn.Module, loss: Any, family: Any) -> Contents:
    if not isinstance(model, nn.Module):
        raise FileError("load takes a path and then the model, built as it was for the fit.")
    with _explaining(path):
        with safetensors.safe_open(os.path.expanduser(path), framework="pt") as file:
            header = _header(path, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _assemble(path, header, tensors, model, loss, family)


def decode(
    content: bytes, path: str | os.PathLike, model: nn.Module, loss: Any = None, family: Any = None
) -> Contents:
    """The inverse of `encode`. Errors name `path` as the place that the bytes came from."""
    with _explaining(path):
        tensors = safetensors.torch.load(content)
        # From memory the library gives no metadata, but it has just checked this header.
        index = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = _header(path, index.get("__metadata__") or {})
        return _assemble(path, header, tensors, model, loss, family)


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
    return archive.read_header(path, metadata[_HEADER], FORMAT_VERSION)


def _assemble(
    path: str | os.PathLike,
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    model: nn.Module,
    loss: Any,
    family: Any,
) -> Contents:
    trained = [site["name"] for block in header["blocks"] for site in block["sites"]]
    if problem := difference(header["model"], identity(model, set(trained))):
        raise FileError(
            f"{path} is for another model: {problem}. Build the model as it was for the fit."
        )
    like = at_least_float32(model.get_parameter(trained[0]).new_empty(0))

    def under(prefix: str, copy: bool = True) -> dict[str, Tensor]:
        """The tensors map the file, which may change, so all must be copied in the end."""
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
        own = family is not None and "custom" in block["family"]
        kind = as_family(family) if own else rebuild(block["family"], families)
        sites = tuple(Site(**site | {"shape": tuple(site["shape"])}) for site in block["sites"])
        means = _joined(mu, sites, members)
        scales = (
            _joined(sigma, sites, members) if kind.marginal.has_scale else torch.zeros_like(means)
        )
        blocks.append(Block(kind, sites, means, scales, under(f"extra/{index}/")))

    replica = replicate(model, {})
    for name, buffer in saved_buffers(replica).items():
        buffer.copy_(tensors[f"buffer/{name}"])
    record = Record(**header["record"])  # whose tuples JSON has turned into lists
    history = tuple(Epoch(*epoch) for epoch in record.history)
    return Contents(
        replica,
        blocks,
        rebuild(header["loss"], losses) if loss is None else as_loss(loss),
        under("learned/"),
        dataclasses.replace(record, history=history, columns=tuple(record.columns)),
        under("member_buffer/"),
        under("trace/"),
    )


def _joined(tensors: Mapping[str, Tensor], sites: Sequence[Site], members: tuple) -> Tensor:
    return torch.cat([tensors[site.name].view(*members, site.size) for site in sites], -1)
