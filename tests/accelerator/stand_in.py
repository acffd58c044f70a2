"""A device that computes on the CPU's memory but keeps CUDA's rules, for machines without a GPU.

It refuses CPU tensors and generators where CUDA does, lists the calls at which the host would wait,
and records graphs that replay kernels on fixed memory. `install()` cannot be undone. Within
`as_mps()` it also refuses what Apple's GPUs lack.
"""

import contextlib
import functools
import re
import traceback
from pathlib import Path

import torch
import torchgen
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import backend_registration

NAME = "standin"
aten = torch.ops.aten
waits: list[str] = []  # every call so far that made the host wait for the device
refusals: list[str] = []  # errors that might be caught, or that a backward pass cannot raise

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HostGenerator = torch.Generator
_generator = _HostGenerator()
_generators = {}  # the device's own, by address: a kernel gets a new Python object for each
_libraries = []
_recording = None
_plays_mps = False

# These only describe memory, so the CPU's kernels serve as they are.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}
# CUDA's kernels for these read a result back, to size an output or to check for an error.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
}
_WHOLE = {"convolution", "convolution_backward", "_linalg_check_errors"}  # no kernel to split into


def _wait(what):
    frames = [f for f in traceback.extract_stack(limit=30) if "/priorwise/" in f.filename]
    waits.append(what + "".join(f" at {f.filename}:{f.lineno}" for f in frames[-1:]))
    if _recording is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {waits[-1]}")


@contextlib.contextmanager
def as_mps():
    global _plays_mps
    _plays_mps = True
    try:
        yield
    finally:
        _plays_mps = False


@functools.cache
def _missing_on_mps():
    """The operators that torch's own table gives a kernel for the CPU and none for MPS."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = dict(entry.split("(", 1) for entry in table.read_text().split("\n- func: ")[1:])

    def is_missing(entry):
        if re.search(r"\b(MPS|CompositeExplicitAutograd\w*)\b[\w, ]*:", entry):
            return False
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        return is_missing(entries[delegate[1]]) if delegate else bool(re.search(r"\bCPU\b", entry))

    return {name for name, entry in entries.items() if is_missing(entry)}


def _refuse(error):
    refusals.append(str(error))  # in case it is caught
    raise error


def _vet_for_mps(values, op=None):
    if not _plays_mps:
        return
    if any(tensor.dtype == torch.float64 for tensor in _tensors(values)):
        _refuse(TypeError("Cannot convert a MPS Tensor to float64 dtype"))
    if op is not None and op.name().removeprefix("aten::") in _missing_on_mps():
        _refuse(NotImplementedError(f"{op} is not currently implemented for the MPS device"))


def _on(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _each(function, value):
    if isinstance(value, dict):
        return {key: _each(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_each(function, v) for v in value)
    return function(value)


def _tensors(value):
    found = []
    _each(found.append, value)
    return [item for item in found if isinstance(item, Tensor)]


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)
    return tensor


def _storage(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )
    storage.host = host
    return storage


def _to_device(value):
    if not isinstance(value, Tensor):
        return value
    empty = torch._C._acc.create_empty_tensor((0,), value.dtype)
    return _point(empty, _storage(value.untyped_storage()), value)


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _on(value):
        return value
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return _point(empty, value.untyped_storage().host, value)


def _vet(op, name, named):
    """Raises where CUDA would, and notes a wait."""
    scalars_pass = torch.Tag.pointwise in op.tags or name in {"fill_", "masked_fill_", *_INDEXING}
    for index, (key, value) in enumerate(named.items()):
        written = op._schema.arguments[index].is_write
        for tensor in _tensors(value):
            if name in _INDEXING and key == "indices":
                if not _on(named["self"]):
                    raise RuntimeError("indices should be on the CPU or on the tensor's device")
                if tensor.dtype == torch.bool or not _on(tensor):
                    _wait(f"{name} by a mask or by indices from the host")
            elif not _on(tensor) and (tensor.ndim or written or not scalars_pass):
                raise RuntimeError(f"Expected all tensors on the same device: {key} of {op}")
    generator = named.get("generator")
    if generator is not None and generator._cdata not in _generators:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if generator is not None and _recording is not None:
        raise RuntimeError("Attempt to increase offset for a generator not in capture mode")
    if name in ("mm", "bmm", "addmm", "mv", "dot") and not named["self"].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for integers on this device")
    if (
        name in _WAITING
        or (name == "repeat_interleave" and named.get("output_size") is None)
        or (name == "normal" and _on(named.get("std")))
        or (name in ("masked_fill_", "index_fill_") and _on(named.get("value")))
    ):
        _wait(name)


def _call(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return op(*args, **kwargs)
    with torch.random.fork_rng([], device_type="cpu"):
        torch.set_rng_state(_generator.get_state())
        result = op(*args, **kwargs)
        _generator.set_state(torch.get_rng_state())
    return result


def _launch(op, args, kwargs, written):
    if _recording is None:
        return _call(op, args, kwargs)
    # A batch norm writes its statistics without declaring it.
    changing = _tensors(args[3:5]) if op is aten.native_batch_norm.default else written
    _recording.undo += [(tensor, tensor.clone()) for tensor in changing if tensor.numel()]
    result = _call(op, args, kwargs)
    _recording.kernels.append((op, args, kwargs, [] if written else _tensors(result)))
    return result


def _kernel(op):
    name, arguments = op._schema.name.removeprefix("aten::"), op._schema.arguments
    tensor_names = [a.name for a in arguments if isinstance(a.type, torch.TensorType)]

    def run(*args, **kwargs):
        named = {
            a.name: args[i] if i < len(args) else kwargs.get(a.name)
            for i, a in enumerate(arguments)
        }
        _vet(op, name, named)
        pairs = {id(t): (t, _to_host(t) if _on(t) else t.clone()) for t in _tensors(named)}
        args, kwargs = _each(
            lambda v: pairs[id(v)][1] if id(v) in pairs else _to_host(v), (args, kwargs)
        )
        written = [pairs[id(t)] for a in arguments if a.is_write for t in _tensors(named[a.name])]
        # A number that torch wrapped as a tensor arrives unwrapped, and needs another overload.
        unwrapped = any(isinstance(named[key], int | float) for key in tensor_names)
        call = op.overloadpacket if unwrapped else op
        result = _launch(call, args, kwargs, [host for _, host in written])
        _vet_for_mps(result, op)
        for tensor, host in written:
            if tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr():  # resized
                _point(tensor, _storage(host.untyped_storage()), host)
        own = {id(host): tensor for tensor, host in written}
        return _each(lambda v: own[id(v)] if id(v) in own else _to_device(v), result)

    return run


def _copy(source, target, non_blocking=False):
    if non_blocking and not _on(target):
        raise RuntimeError("CUDA would let the host read this copy before it has arrived")
    if _on(source) != _on(target) and source.numel() and (_recording or not non_blocking):
        _wait("copy to the host" if _on(source) else "copy from the host")
    if _plays_mps and non_blocking and not _on(source):
        _refuse(RuntimeError("MPS would read this copy's source after the host had freed it"))
    _vet_for_mps(target)  # even on the host, since the cast would come before the copy
    host = _to_host(target)
    _launch(aten.copy_.default, (host, _to_host(source)), {}, [host])
    return target


def _allocating(op):
    def allocate(*args, **kwargs):
        host = op(*args, **_each(_to_host, kwargs))
        _vet_for_mps(host)
        if host.is_floating_point():  # so that reading unwritten memory shows
            host.untyped_storage().fill_(255)
        return _to_device(host)

    return allocate


def _recurrent(op):
    def refuse(gradient):
        refusals.append("cudnn RNN backward can only be called in training mode")

    def run(*args):
        results, training = decomposition_table[op](*args), args[6]
        if not training and results[0].requires_grad:
            results[0].register_hook(refuse)
        return results

    return run


def _register_kernels():
    library = torch.library.Library("aten", "IMPL")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, overload = full.partition("::")
        name, _, variant = overload.partition(".")
        if space != "aten" or not (has(full, "CPU") or name in _WHOLE):
            continue
        if has(full, "CompositeImplicitAutograd") or name == "_fused_sdp_choice":
            continue
        op = getattr(getattr(aten, name), variant or "default")
        if name in _VIEWS or name in ("set_", "is_set_to"):
            kernel = functools.partial(op.redispatch, _CPU_KERNEL)
        else:
            kernel = _allocating(op) if name in ("empty", "empty_strided") else _kernel(op)
        library.impl(overload, kernel, "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    for name in ("lstm", "gru"):
        library.impl(f"{name}.input", _recurrent(getattr(aten, name).input), "AutogradPrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "conv2d"):
        library.impl(name, _autocasting(getattr(aten, name).default), "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend([library, others])


def _autocasting(op):
    def narrowed(value):
        single = _on(value) and value.dtype == torch.float32
        return value.to(torch.get_autocast_dtype(NAME)) if single else value

    def run(*args, **kwargs):
        key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
        with torch._C._ExcludeDispatchKeyGuard(key):
            return op(*_each(narrowed, args), **kwargs)

    return run


class _DeviceGenerator(_HostGenerator):
    device = property(lambda self: torch.device(NAME, 0))

    def __init__(self):
        _generators[self._cdata] = self


class _Generators(type):
    def __call__(cls, device="cpu"):
        return _DeviceGenerator() if torch.device(device).type == NAME else _HostGenerator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class _Module(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1)  # a seed gives other numbers than on the CPU

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        pass


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _register_kernels()
    torch.Generator = _Generators("Generator", (), {})
    clone = torch.UntypedStorage.clone  # deepcopy calls it, and the device has no allocator
    torch.UntypedStorage.clone = lambda s: (
        _storage(s.host.clone()) if hasattr(s, "host") else clone(s)
    )
    return torch.device(NAME, 0)


class _Graph:
    def __init__(self):
        self.kernels, self.undo = [], []

    def replay(self):
        for op, args, kwargs, outputs in self.kernels:
            for output, new in zip(outputs, _tensors(_call(op, args, kwargs)), strict=False):
                output.copy_(new)


class Recorder:
    """Stands in for `CudaRecorder`. As there, a replay runs no Python of the step's."""

    def __init__(self, device):
        pass

    def memory(self):
        return 0, 1

    def release(self):
        pass

    def rehearse(self, step):
        before = len(waits)
        return step(), len(waits) > before

    def record(self, step):
        global _recording
        graph = _recording = _Graph()
        state = _generator.get_state()
        try:
            loss = step()
        finally:  # a capture runs nothing
            _recording = None
            _generator.set_state(state)
            for tensor, before in reversed(graph.undo):
                tensor.copy_(before)

        def replay():
            graph.replay()
            return loss

        return replay
