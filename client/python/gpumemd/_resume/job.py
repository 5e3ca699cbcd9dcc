"""Describes a model and its optimizers to the native run, and ties them to its pool."""

import ctypes
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _abi, _log, _native, _shards, _torch
from gpumemd._native import Handle, library
from gpumemd._resume.extras import Extras
from gpumemd._resume.fallback import Fallback
from gpumemd._resume.sharded_stage import ShardedStage, renumbered
from gpumemd._resume.stage import Stage, Staging
from gpumemd._resume.tensors import JobTensors
from gpumemd.communicator import native_communicator
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import DistributedFusedAdam, FusedOptimizer, _plan, _planner, _state
from gpumemd.optimizers._plan import Member
from gpumemd.pool import Pool

# The pool's folder for each of a parameter's Keys that has its shape.
_FOLDERS = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq", "master": "masters"}

Optimizer = FusedOptimizer | DistributedFusedAdam


class Job:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        extra: Mapping[str, Any],
        device: object,
    ) -> None:
        self.optimizers = optimizers
        self.fallback = Fallback()
        self.tensors = JobTensors(model)
        # For each optimizer, the parameters that get state.
        self._members: list[list[Member]] = []
        self._sharded: dict[int, ShardedStage] = {}
        for number, optimizer in enumerate(optimizers):
            self._members.append(self._enlist(number, optimizer))
        self.device = _choose_device(device, self.tensors)
        self.extras = Extras(extra, self.tensors, self.device)
        self.tensors.check_not_aliased()
        self._names = {key: entry.name for key, entry in self.tensors.weights.items()}

    def _enlist(self, number: int, optimizer: Optimizer) -> list[Member]:
        if not isinstance(optimizer, Optimizer):
            raise InvalidArgumentError(
                f"a kill would tear the step of a {type(optimizer).__name__}; use "
                "one of gpumemd.optimizers, such as FusedAdam"
            )
        if optimizer._stage is not None and not optimizer._stage.released:
            raise Error("the optimizer has a live writer: its run is open; call run.close() first")
        members = []
        for index, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                self.tensors.ensure_weight(f"optimizer{number}.{index}.{position}", parameter)
                if parameter.requires_grad and isinstance(optimizer, FusedOptimizer):
                    if not parameter.is_meta:
                        name = self.tensors.weights[id(parameter)].name
                        _plan.check_parameter(parameter, repr(name))
                    state = optimizer.state.get(parameter, {})
                    keys = optimizer._keys_of(parameter, group, state)
                    dtype = _planner.gradient_dtype(parameter)
                    members.append(Member(parameter, index, state, keys, dtype))
        if isinstance(optimizer, FusedOptimizer):
            optimizer._planner.warn_of_missing_masters(members)
        else:
            self._sharded[number] = ShardedStage(optimizer)
        return members

    def join(self, group: object) -> None:
        """Collective, unlike the constructor."""
        self.group = _bind_group(group, self.optimizers, self.device)

    def open(self, client: Handle, name: str, flags: int, first_step: int) -> Handle:
        """Calls gpumemd_run_resume."""
        weights = _native.SpecArray([entry.spec() for entry in self.tensors.weights.values()])
        buffers = _native.SpecArray([entry.spec() for entry in self.tensors.buffers.values()])
        index_of = {key: index for index, key in enumerate(self.tensors.weights)}
        rows = self._trained(index_of)
        rules = (ctypes.c_int32 * len(self.optimizers))(*[each._rule for each in self.optimizers])
        trained = _native.struct_array(_abi.Trained, rows)
        gathered = _native.struct_array(
            _abi.Gathered,
            [(index_of[id(p)], n) for n, stage in self._sharded.items() for p in stage.parameters],
        )
        shards = _native.struct_array(_abi.Shard, self._shards())
        texts = [_native.encode(text, "a name") for pair in self._settings() for text in pair]
        settings = (ctypes.c_char_p * len(texts))(*texts)
        spec = _abi.RunSpec(
            *(weights.address, len(self.tensors.weights)),
            *(buffers.address, len(self.tensors.buffers)),
            *(ctypes.addressof(trained), len(rows)),
            *(ctypes.addressof(settings), len(texts) // 2),
            *(ctypes.addressof(rules), len(rules)),
            *(ctypes.addressof(gathered), len(gathered)),
            *(ctypes.addressof(shards), len(shards)),
        )
        target = _native.encode(name, "a job's name"), _native.device_name(self.device)
        stream = _torch.current_stream(self.device)

        def call(on_wait: Any) -> Handle:
            options = _abi.RunOptions(
                flags, on_wait, None, self.group._as_parameter_, stream, first_step
            )
            arguments = *target, ctypes.byref(spec), ctypes.byref(options)
            # The call has a thread of its own, whose current GPU is not the job's.
            gpu = self.device.index if self.device.type == "cuda" else -1
            with torch.cuda.device(gpu), self.fallback.offered(self, options):
                return Handle("run", library.gpumemd_run_resume, client, *arguments)

        return _native.waiting(call)

    def _trained(self, index_of: Mapping[int, int]) -> list[Any]:
        rows = [
            renumbered(fragment, index_of[id(stage.parameters[fragment.weight])], number)
            for number, stage in self._sharded.items()
            for fragment in stage.fragments
        ]
        for number, members in enumerate(self._members):
            mesh = _shards.widest_mesh(member.parameter for member in members)
            for parameter, group, state, keys, gradient_dtype in members:
                shard = self.tensors.weights[id(parameter)].shard
                row = _abi.Trained(index_of[id(parameter)], number, group, "mask" in state)
                row.master, row.master_kind = keys.master is not None, keys.master_kind
                row.no_momentum = keys.first_moment is None
                row.gradient_dtype = _native.dtype_code(gradient_dtype)
                row.replicas = _shards.replicas(parameter, mesh)
                if shard is not None and shard.padded:
                    row.is_fragment, row.fragment_size = True, shard.local_shape.numel()
                rows.append(row)
        return rows

    def _shards(self) -> list[tuple[Any, ...]]:
        return [
            (
                index,
                (ctypes.c_int64 * entry.tensor.dim())(*entry.tensor.shape),
                entry.tensor.dim(),
                entry.shard.start is not None,
                entry.shard.start or 0,
            )
            for index, entry in enumerate(self.tensors.weights.values())
            if entry.shard is not None and not entry.shard.replicated
        ]

    def _settings(self) -> list[tuple[str, str]]:
        settings = [*self.tensors.ties, *self.extras.settings()]
        for number, optimizer in enumerate(self.optimizers):
            settings += [
                (f"{what} of optimizer {number}", value)
                for what, value in _hyperparameters(optimizer)
            ]
        return [(what, _show(value)) for what, value in settings]

    def attach(
        self, run: Handle, pool: Pool, first_time: bool, on_step: Callable[[bool], None]
    ) -> list[Staging]:
        """Points the model and the optimizers at the pool; the first time, moves them there."""
        weights = self.tensors.weights
        self.tensors.move_into(pool._find(self.tensors.pool_names()).to_torch(), copy=first_time)

        def find_mask(parameter: torch.Tensor) -> Any:
            return pool.tensor(f"masks/{weights[id(parameter)].state_name}")

        stages: list[Staging] = []
        for number, optimizer in enumerate(self.optimizers):
            handle = Handle("optimizer", library.gpumemd_run_optimizer, run, number)
            if isinstance(optimizer, DistributedFusedAdam):
                self._sharded[number].attach(handle, pool, self._names, first_time, on_step)
                stages.append(self._sharded[number])
                continue
            members = self._move_state(number, handle, pool, first_time)
            plan = _plan.Plan(members, optimizer._rule, handle) if members else None
            optimizer._planner.forget()
            optimizer._stage = Stage(plan, members, self._names, find_mask, on_step)
            stages.append(optimizer._stage)
        self.extras.attach(run)
        return stages

    def _move_state(
        self, number: int, handle: Handle, pool: Pool, first_time: bool
    ) -> list[Member]:
        optimizer, members = self.optimizers[number], self._members[number]
        described = (_abi.Parameter * len(members))()
        library.gpumemd_optimizer_parameters(handle, described, len(members))
        wanted: list[dict[str, str]] = []
        for member, native in zip(members, described, strict=True):
            folders = {getattr(member.keys, role): folder for role, folder in _FOLDERS.items()}
            folders["mask" if native.masked else None] = "masks"
            name = self.tensors.weights[id(member.parameter)].state_name
            wanted.append({key: f"{folder}/{name}" for key, folder in folders.items() if key})
        names = [f"step_counts/{number}", f"gradient_norms/{number}"]
        found = iter(pool._find(names + [n for each in wanted for n in each.values()]).to_torch())
        steps, norms = next(found).unbind(), next(found)
        moved = []
        for index, (member, keys) in enumerate(zip(members, wanted, strict=True)):
            parameter = member.parameter
            homes = {"step": steps[index], **{key: next(found) for key in keys}}
            if shard := self.tensors.weights[id(parameter)].shard:
                homes |= {key: shard.wrap(homes[key]) for key in keys if key != "mask"}
            if member.keys.grad_norm:
                homes[member.keys.grad_norm] = norms[index]
            if first_time and member.state:
                _state.conform(parameter, member.state, member.keys)
                for key, home in homes.items():
                    home.copy_(member.state[key])
            elif first_time and member.keys.master == "master":
                homes["master"].copy_(parameter.detach())
            optimizer.state[parameter] = homes
            moved.append(member._replace(state=homes))
            if not first_time:
                parameter.grad = None
            elif parameter.grad is not None and self.group.size == 1 and not shard:
                gradient = pool.tensor(f"gradients/{self._names[id(parameter)]}")
                parameter.grad = gradient.copy_(parameter.grad)
        self._members[number] = [member._replace(state={}) for member in members]
        return moved

    def detach(self) -> None:
        """Gives the model and the optimizers copies of all that they have in the pool."""
        self.tensors.move_out()
        for optimizer, members in zip(self.optimizers, self._members, strict=True):
            for parameter, *_ in members:
                parameter.grad = None
                state = optimizer.state[parameter]
                state.update({key: tensor.clone() for key, tensor in state.items()})

    def restart_shards(self) -> None:
        for stage in self._sharded.values():
            stage.restart_masters()

    def release(self) -> None:
        self.extras.release()
        for optimizer in self.optimizers:
            if isinstance(optimizer, FusedOptimizer):
                optimizer._planner.forget()

    def detach_shards(self) -> None:
        """A sharded optimizer can go on only with a copy of its state."""
        for stage in self._sharded.values():
            stage.leave_pool()

    def capture_optimizers(self) -> list[dict[str, Any]]:
        return [
            {
                "groups": [
                    {key: value for key, value in group.items() if not key.startswith("param")}
                    for group in optimizer.param_groups
                ],
                **{key: getattr(optimizer, key) for key in optimizer._settings},
            }
            for optimizer in self.optimizers
        ]

    def restore_optimizers(self, states: Sequence[Mapping[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            for group, saved in zip(optimizer.param_groups, state["groups"], strict=True):
                group.update(saved)
            for key in optimizer._settings:
                setattr(optimizer, key, state[key])


def _choose_device(requested: Any, tensors: JobTensors) -> torch.device:
    if requested is None:
        requested = tensors.only_device() or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device("cpu" if requested == "host" else requested)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f'cannot train on {requested!r}; use "cpu", "cuda" or "cuda:N"')
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise Error(f'PyTorch sees no {device}; check nvidia-smi, or use "cpu"', "NOT_FOUND")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def default_group(optimizers: Sequence[object]) -> Any:
    """None stands for torch's default group."""
    sharded = (each for each in optimizers if isinstance(each, DistributedFusedAdam))
    return next((each.process_group for each in sharded), None)


def _bind_group(group: Any, optimizers: Sequence[Optimizer], device: torch.device) -> Any:
    sharded = [each for each in optimizers if isinstance(each, DistributedFusedAdam)]
    ranks = native_communicator(group, device)
    if any(each.process_group_size > ranks.size or each.device != device for each in sharded):
        raise InvalidArgumentError(
            "a DistributedFusedAdam must be on the job's device, with all its ranks in `group`"
        )
    if group is None and ranks.size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        _log.warning(
            "the launcher started several ranks, and this one resumes by itself; pass `group` "
            "for all to come back at the same step"
        )
    return ranks


def _hyperparameters(optimizer: Optimizer) -> list[tuple[str, object]]:
    """Those that it was built with, whatever a scheduler or a checkpoint has done since."""
    first = optimizer._first_options
    settings: list[tuple[str, object]] = [(key, first[0][key]) for key in optimizer._settings]
    own = [key for key in first[0] if key not in optimizer._settings]
    settings.append(("the number of groups", str(len(optimizer.param_groups))))
    for number, (options, group) in enumerate(zip(first, optimizer.param_groups, strict=False)):
        settings += [(f"{key} of group {number}", options[key]) for key in own]
        if "max_lr" in group:  # Where OneCycleLR keeps its own.
            settings.append((f"max_lr of group {number}", group["max_lr"]))
    return settings


def _show(value: Any) -> str:
    """The same text for the same number, whatever its type."""
    if isinstance(value, str):
        return value
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_show, value))})"
    is_number = isinstance(value, numbers.Real | torch.Tensor) and not isinstance(value, bool)
    return repr(float(value) if is_number else value)
