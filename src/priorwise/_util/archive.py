"""What the safetensors files share: a JSON header, a checksum, an atomic write and their errors.

The format holds only dense real tensors, so a complex or sparse one is stored as several of those.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from priorwise._util.atomic import replacing
from priorwise.errors import FileError

_CHECKSUM, _LAYOUTS = "checksum", "layouts"
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Archive(NamedTuple):
    """What a file holds. The tensors may map the file, so copy those that are to be kept."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]


class Format(NamedTuple):
    """One kind of file.

    Its header lies under the metadata's `key`. `version` is today's, and every file since version
    `checked_since` has a checksum. `if_absent` ends the message for a file without that key.
    """

    key: str
    version: int
    checked_since: int
    if_absent: str

    def write(self, path: str | os.PathLike, archive: Archive) -> None:
        """Saves it atomically. The library's own writer would leave a hidden file if killed."""
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(self._pieces(archive))

    def encode(self, archive: Archive) -> bytes:
        """What `write` would put in the file."""
        return b"".join(self._pieces(archive))

    def read(self, path: str | os.PathLike) -> Archive:
        """The inverse of `write`, for a file of any version. Call it within `explaining`."""
        with safetensors.safe_open(os.path.expanduser(path), framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return self._checked(path, file.metadata() or {}, tensors)

    def decode(self, content: bytes, path: str | os.PathLike) -> Archive:
        """The inverse of `encode`. Errors name `path` as the place that the bytes came from."""
        tensors = safetensors.torch.load(content)
        # From memory the library gives no metadata, but it has just checked this index.
        index = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return self._checked(path, index.get("__metadata__") or {}, tensors)

    def _pieces(self, archive: Archive) -> Iterator[Any]:
        tensors, layouts = _as_dense(archive.tensors)
        metadata = {self.key: json.dumps(archive.header | {"version": self.version})}
        metadata |= {_LAYOUTS: json.dumps(layouts)} if layouts else {}
        index: dict[str, Any] = {"__metadata__": metadata}
        # The widest come first, which aligns them all.
        names, offset = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
        for name in names:
            tensor = tensors[name]
            if tensor.dtype not in _DTYPE_NAMES:
                raise FileError(f"A file cannot hold {name!r}, of {tensor.dtype}. Convert it.")
            span, offset = [offset, offset + tensor.nbytes], offset + tensor.nbytes
            kind = _DTYPE_NAMES[tensor.dtype]
            index[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": span}
        metadata[_CHECKSUM] = _checksum(metadata, tensors)
        text = json.dumps(index, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        yield from (raw_bytes(tensors[name]) for name in names)

    def _checked(
        self, path: str | os.PathLike, metadata: dict[str, str], tensors: dict[str, Tensor]
    ) -> Archive:
        if self.key not in metadata:
            raise FileError(f"{path} holds tensors but {self.if_absent}")
        header = json.loads(metadata[self.key])
        if header["version"] > self.version:
            raise FileError(
                f"{path} has format version {header['version']}, and this priorwise reads up to "
                f"{self.version}. Upgrade priorwise."
            )
        saved = metadata.pop(_CHECKSUM, None)
        is_checked = saved is not None or header["version"] >= self.checked_since
        if is_checked and saved != _checksum(metadata, tensors):
            raise FileError(
                f"{path} is damaged or was edited: its checksum does not match what it holds. "
                "Copy it again, or write it again."
            )
        return Archive(header, _from_dense(tensors, json.loads(metadata.get(_LAYOUTS, "{}"))))


def raw_bytes(tensor: Tensor) -> memoryview:
    """A dense tensor's numbers in order, without a copy if they lie so on the host."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):  # `contiguous` leaves the stride of a single number as it is
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    listed = [[name, _DTYPE_NAMES[tensors[name].dtype], tensors[name].shape] for name in names]
    total = zlib.crc32(json.dumps([sorted(metadata.items()), listed]).encode())
    for name in names:
        total = zlib.crc32(raw_bytes(tensors[name]), total)
    return f"{total:08x}"


def _as_dense(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Dense real tensors, and what it takes to make the others from them again."""
    dense, layouts = {}, dict[str, Any]()
    for name, tensor in tensors.items():
        tensor, layout = tensor.detach(), dict[str, Any]()
        if tensor.layout != torch.strided:
            layout |= {"layout": str(tensor.layout), "shape": list(tensor.shape)}
            if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
                layout["blocksize"] = list(tensor.values().shape[1:3])
            entries = tensor.to_sparse_coo().coalesce()
            dense[f"{name}#indices"], tensor = entries.indices(), entries.values()
        if tensor.is_complex():
            layout["complex"], tensor = True, torch.view_as_real(tensor.resolve_conj())
        dense[name] = tensor
        layouts |= {name: layout} if layout else {}
    return dense, layouts


def _from_dense(tensors: dict[str, Tensor], layouts: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, layout in layouts.items():
        tensor = tensors[name].clone()
        if layout.get("complex"):
            tensor = torch.view_as_complex(tensor)
        if "layout" in layout:
            indices = tensors.pop(f"{name}#indices").clone()
            tensor = torch.sparse_coo_tensor(
                indices, tensor, layout["shape"], check_invariants=True
            ).coalesce()
            kind = getattr(torch, layout["layout"].removeprefix("torch."))
            tensor = tensor.to_sparse(layout=kind, blocksize=layout.get("blocksize"))
        tensors[name] = tensor
    return tensors


@contextlib.contextmanager
def explaining(
    path: str | os.PathLike, kind: str, remedy: str, clear: type[Exception]
) -> Iterator[None]:
    """Turns a failure to read a saved `kind` into a FileError. `clear` errors pass as they are."""
    try:
        yield
    except clear:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}. Check the path.") from error
    except (
        safetensors.SafetensorError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        raise FileError(
            f"{path} is truncated, damaged or not a saved {kind} ({error!r}). "
            f"Copy it again, or {remedy} again."
        ) from error
