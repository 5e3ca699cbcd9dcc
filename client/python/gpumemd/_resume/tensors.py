"""A job's weights and buffers, and how they come to live in its pool."""

import weakref
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpumemd import _log, _shards, _torch
from gpumemd._native import Spec
from gpumemd._resume.dtensors import Shard, fsdp_records
from gpumemd._resume.stage import version_of
from gpumemd.errors import Error, InvalidArgumentError

# Where a tensor is held: a dictionary and its key there.
Place = tuple[MutableMapping[str, Any], str]


@dataclass
class Entry:
    name: str
    tensor: torch.Tensor
    places: list[Place] = field(default_factory=list)
    persistent: bool = True
    shard: Shard | None = None

    @property
    def state_name(self) -> str:
        """Its name in the folders of optimizer state."""
        return self.name + ("@0" if self.shard and self.shard.padded else "")

    def spec(self) -> Spec:
        tensor = self.tensor
        if self.shard is not None:
            return Spec(self.name, tensor.dtype, self.shard.shape)
        permuted = not tensor.is_contiguous() and _torch.is_dense(tensor)
        return Spec(self.name, tensor.dtype, tensor.shape, tensor.stride() if permuted else None)


class JobTensors:
    """Each tensor once, under the first name that it has."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.weights: dict[int, Entry] = {}
        self.buffers: dict[int, Entry] = {}
        self.ties: list[tuple[str, str]] = []
        self.modules = dict(_unwrapped(model).named_modules())
        self._fsdp = fsdp_records(self.modules.values())
        self._empty_buffers: list[tuple[str, Place]] = []
        self._versions: list[int] = []
        self._homes: list[int] = []
        self._buffer_homes: list[torch.Tensor] = []
        self._warned = False
        for path, module in self.modules.items():
            prefix = f"{path}." if path else ""
            for key, weight in module._parameters.items():
                if weight is not None:
                    self._add(self.weights, prefix + key, weight, (module._parameters, key))
            for key, buffer in module._buffers.items():
                persistent = key not in module._non_persistent_buffers_set
                if buffer is not None:
                    self.add_buffer(prefix + key, (module._buffers, key)).persistent = persistent
                elif persistent:
                    self._empty_buffers.append((prefix + key, (module._buffers, key)))

    def _add(
        self, entries: dict[int, Entry], name: str, tensor: torch.Tensor, *places: Place
    ) -> Entry:
        entry = entries.get(id(tensor))
        if entry is None:
            shard = None
            if entries is self.weights and _shards.is_sharded(tensor):
                shard = Shard(name, tensor, self._fsdp.get(id(tensor)))
            _torch.require_plain(_shards.local(tensor) if shard else tensor, repr(name))
            entry = entries[id(tensor)] = Entry(name, tensor, shard=shard)
        else:
            self.ties.append((name, f"tied to {entry.name}"))
        entry.places += places
        return entry

    def add_buffer(self, name: str, place: Place) -> Entry:
        return self._add(self.buffers, name, place[0][place[1]], place)

    def ensure_weight(self, name: str, parameter: torch.Tensor) -> None:
        """For an optimizer's parameter, which need not be the model's."""
        if id(parameter) not in self.weights:
            self._add(self.weights, name, parameter)

    def entries(self) -> list[Entry]:
        return [*self.weights.values(), *self.buffers.values()]

    def pool_names(self) -> list[str]:
        return [
            *(f"weights/{entry.name}" for entry in self.weights.values()),
            *(f"buffers/{entry.name}" for entry in self.buffers.values()),
        ]

    def only_device(self) -> torch.device | None:
        """None if all the weights are on the meta device."""
        real = [entry for entry in self.weights.values() if not entry.tensor.is_meta]
        if not real:
            return None
        device = real[0].tensor.device
        for entry in self.entries():
            if entry.tensor.device != device and not entry.tensor.is_meta:
                raise InvalidArgumentError(
                    f"{entry.name!r} is on {entry.tensor.device} and {real[0].name!r} on {device}; "
                    "pass `device` to move the whole job to one"
                )
        return device

    def check_not_aliased(self) -> None:
        owners: dict[int, Entry] = {}
        for entry in self.entries():
            address = 0 if entry.shard else entry.tensor.data_ptr()
            if address and entry.tensor.numel() and owners.setdefault(address, entry) is not entry:
                raise InvalidArgumentError(
                    f"{entry.name!r} and {owners[address].name!r} share memory but are two "
                    "tensors, which would come apart; tie them by assigning one to the other"
                )

    def move_into(self, homes: Iterable[torch.Tensor], copy: bool) -> None:
        """Makes each tensor a view of its home. It stays the same Python object."""
        recurrent = [m for m in self.modules.values() if isinstance(m, torch.nn.RNNBase)]
        for module in recurrent:
            module._flat_weight_refs = []  # swap_tensors refuses a tensor with weak references.
        for entry, home in zip(self.entries(), homes, strict=True):
            tensor = entry.tensor
            if entry.shard is not None:
                entry.shard.move_into(home, copy)
                continue
            if tensor.is_meta:
                twin = torch.Tensor._make_subclass(type(tensor), home, tensor.requires_grad)
                twin.__dict__.update(tensor.__dict__)
                if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
                    twin.grad_dtype = tensor.grad_dtype
                torch.utils.swap_tensors(tensor, twin)  # type: ignore[no-untyped-call, unused-ignore]
                continue
            if copy:
                home.copy_(tensor.detach())
            tensor.data = home
        for module in recurrent:
            module._flat_weight_refs = [
                w if w is None else weakref.ref(w) for w in module._flat_weights
            ]
        self._homes = [entry.tensor.data_ptr() for entry in self.buffers.values()]
        self._buffer_homes = [entry.tensor.detach() for entry in self.buffers.values()]

    def move_out(self) -> None:
        for entry in self.entries():
            if entry.shard is not None:
                entry.shard.move_out()
                continue
            current = [holder.get(key) for holder, key in entry.places]
            for tensor in {id(t): t for t in [entry.tensor, *current] if t is not None}.values():
                tensor.data = tensor.detach().clone()
        self._homes, self._buffer_homes = [], []

    def fill(self, initialize: Callable[[], object], blank: Iterable[Entry]) -> None:
        """Runs `initialize`, which must not overlook the buffers that no state_dict has."""
        hidden = [(entry, version_of(entry.tensor)) for entry in blank if not entry.persistent]
        with torch.no_grad():
            initialize()
        self.check_in_place()
        self.collect_buffers()
        for entry, version in hidden:
            tensor = entry.tensor
            if version_of(tensor) == version and tensor.numel() and not tensor.any():
                raise Error(
                    f"`initialize` left buffer {entry.name!r} empty, and no state_dict holds it; "
                    "fill it there, or build its module outside the meta device"
                )

    def check_in_place(self) -> None:
        """Refuses weights that the model has replaced since they were moved."""
        for entry in self.weights.values():
            # FSDP2 has the gathered parameter in a shard's place for a while.
            for holder, key in () if entry.shard else entry.places:
                if holder.get(key) is not entry.tensor:
                    raise Error(
                        f"the model has replaced its parameter {entry.name!r}, so the pool's is "
                        "no longer trained; change the model before gpumemd.resume, and set "
                        "values in place"
                    )

    def collect_buffers(self) -> None:
        """Brings back the buffers that were assigned to, as in `self.count = self.count + 1`."""
        strays = []
        for entry, address, home in zip(
            self.buffers.values(), self._homes, self._buffer_homes, strict=True
        ):
            for holder, key in entry.places:
                current = holder.get(key)
                if current is not None and current.shape == home.shape:
                    if current.data_ptr() == address:
                        continue
                    if current.dtype == home.dtype:
                        # Copied first, since it may be another buffer's home.
                        strays.append((holder, key, home, current.detach().clone()))
                        continue
                if entry.persistent:
                    raise _changed_buffer(entry.name)
        for name, (holder, key) in self._empty_buffers:
            if holder.get(key) is not None:
                raise _changed_buffer(name)
        for holder, key, home, value in strays:
            holder[key] = home.copy_(value).detach()

    def note_versions(self) -> None:
        self._versions = [version_of(entry.tensor) for entry in self.weights.values()]

    def warn_of_outside_writes(self) -> None:
        if self._warned:
            return
        for entry, version in zip(self.weights.values(), self._versions, strict=True):
            if version_of(entry.tensor) != version:
                self._warned = True
                _log.warning(
                    f"{entry.name!r} was written outside the optimizer's step. No commit covers "
                    "such a write, so a kill near it leaves that weight at no whole step"
                )
                return


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """So that names are the same with and without DDP and torch.compile."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _changed_buffer(name: str) -> Error:
    return Error(
        f"buffer {name!r} has changed its shape or dtype, so the pool cannot keep it; give it its "
        "final form before gpumemd.resume, or register it with persistent=False if it is a cache"
    )
