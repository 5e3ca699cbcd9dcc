"""A script's model, optimizers and extras, tied to a native run."""

import fnmatch
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gpumemd import _shards, _torch
from gpumemd._collectives.group import native_communicator
from gpumemd._launcher import reporter
from gpumemd._native import Handle, library
from gpumemd._resume import (
    abi,
    collector,
    cuda_graphs,
    ddp_buckets,
    dtensors,
    gradients,
    modules,
    moves,
    optimizers,
    step_hooks,
    stored_state,
    watch,
)
from gpumemd._resume.attributes import Attributes
from gpumemd._resume.edits import Edits
from gpumemd._resume.extras import ATTRIBUTES, Access, Extras
from gpumemd._resume.growth import Growth
from gpumemd._resume.inventory import Group, Inventory, Leaf, is_models, short_name
from gpumemd._resume.late_changes import LateChanges
from gpumemd._resume.overrides import Override
from gpumemd._resume.placement import Placement
from gpumemd._resume.script_settings import owner_of
from gpumemd._resume.settings import EditPolicy
from gpumemd._resume.step_hooks import StepHooks
from gpumemd._resume.stored_job import Description, full_signature
from gpumemd._resume.strangers import Strangers
from gpumemd._resume.unlisted_schedulers import UnlistedSchedulers
from gpumemd._resume.way_back import WayBack
from gpumemd.errors import Error, InvalidArgumentError

# How many steps between two commits move their new state at once. The commit moves the rest, so
# that a script with an optimizer for each parameter is not scanned once for each.
_EARLY_SCANS = 8

# The job that each model and optimizer was last in.
_last_job: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Job:
    """Before `connect` it only reads the script's objects."""

    placement: Placement

    def __init__(
        self,
        model: torch.nn.Module,
        given: Sequence[Any],
        extra: Mapping[str, Any],
        device: object,
        allow_non_finite: Sequence[str],
        policy: EditPolicy,
    ) -> None:
        reporter.note_resume()
        cuda_graphs.forget()
        self._name = ""
        self.model, self.policy = model, policy
        self.extras = Extras(extra)
        labelled = [(str(number), optimizer) for number, optimizer in enumerate(given)]
        labelled += [(f"extra.{name}", each) for name, each in self.extras.optimizers.items()]
        self.optimizers = optimizers.with_inner_ones(labelled)
        if any(map(step_hooks.is_hooked, self.optimizers.values())):
            raise Error("the optimizer has a live writer: its run is open; call run.close() first")
        self.extras.include(model, self.optimizers)
        used = [
            label
            for label, optimizer in self.optimizers.items()
            if optimizer in _last_job or optimizers.has_been_used(optimizer)
        ]
        self.edits = Edits(self.optimizers, self.extras, policy, used)
        # What must stay the same. The table's `settings` hold it.
        schedulers = {owner_of(each.name): "a scheduler" for each in self.edits.schedulers}
        self.facts = self.extras.kinds() | schedulers | dict(policy.facts)
        found = modules.of_job(model, self.extras.modules)
        dtensors.reshard([module for _, module in found])
        self.bucket_orders = ddp_buckets.orders_of([module for _, module in found])
        self.device = _choose_device(device, model, self.optimizers.values())
        self.relocates = device is not None or any(each.is_meta for each in model.parameters())
        self.extras.place_scalers(self.device)
        self.late = LateChanges(self.extras, self.device)
        with collector.paused():
            self.attributes = Attributes(found, self.device)
        self.extras.include_attributes(Access(self.attributes.read, self.attributes.write))
        listed = self.extras.objects.values()
        self.unlisted = UnlistedSchedulers(self.optimizers, given, listed, policy.changed)
        self.way_back = WayBack(
            *(self.optimizers, self.attributes, self.unlisted, policy.changed),
            extras=self.extras,
            scheduling={*self.extras.schedulers, *(each.root for each in self.edits.schedulers)},
        )
        self._patterns = allow_non_finite
        self._hooks: list[StepHooks] = []
        self._strangers: Strangers | None = None
        # The model's gradients, for a script that has no optimizer.
        self._by_hand: gradients.Gradients | None = None
        self.overrides: list[Override] = []
        self.first_signature: dict[str, str] = {}
        self.first_training: dict[str, bool] = {}
        self.first_groups: dict[str, list[Group]] = {}
        # The scan that the run's table follows, without its leaves. None asks for a new one.
        self._inventory: Inventory | None = None
        # The watch's fingerprint when the table last fitted the script's objects, or 0.
        self._fingerprint = 0
        self._described: tuple[Description | None, bytes] = None, b""
        # The parameters whose gradient the script also keeps as state, with its name and place.
        self._held_gradients: list[tuple[torch.Tensor, str, tuple[Any, Any]]] = []
        self._early_scans = 0
        self._pickled_tensors = 0
        self._requires_grad = b""

    @collector.paused()
    def scan(self) -> Inventory:
        self._inventory, self._fingerprint = None, 0
        inventory = Inventory(self.model, self.optimizers, self.extras)
        trained = {inventory.names[id(p)] for p in inventory.trained if p.requires_grad}
        exempt = {name for pattern in self._patterns for name in _matching(pattern, inventory)}
        on_gpu = self.device.type == "cuda"
        for leaf in inventory.leaves:
            entry = leaf.entry
            flags = abi.STATE_ON_HOST * (on_gpu and leaf.tensor.is_cpu)
            if entry.role != abi.STATE_OPTIMIZER and leaf.owner not in trained:
                flags |= abi.STATE_FROZEN
            # An attribute may be a loss that has overflowed, or a minimum that is still infinite.
            is_attribute = entry.name.startswith(f"buffers/extra/{ATTRIBUTES}/")
            if is_attribute or leaf.owner in exempt or entry.name in exempt:
                flags |= abi.STATE_ALLOW_NON_FINITE
            if flags:
                leaf.entry = entry._replace(flags=entry.flags | flags)
        return inventory

    def check(self, inventory: Inventory) -> None:
        """Refuses, before any pool exists, what a commit could not take."""
        for pattern in self._patterns:
            if not _matching(pattern, inventory):
                raise InvalidArgumentError(
                    f"allow_non_finite has {pattern!r}, which matches no tensor; give names as in "
                    "the model's state_dict, or patterns such as 'head.*'"
                )
        self._require_devices(
            leaf for leaf in inventory.leaves if not self._is_misplaced(leaf, inventory)
        )
        stored_state.dumps(
            [inventory.watch.values.read(), inventory.skeletons], names=self.extras.names
        )

    def _require_devices(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if not leaf.tensor.is_cpu and leaf.tensor.device != self.device:
                raise InvalidArgumentError(
                    f"{leaf.entry.name!r} is on {leaf.tensor.device} and the job on {self.device}; "
                    "a job has one GPU on each rank, so pass `device` to move all of it to one"
                )

    def _is_misplaced(self, leaf: Leaf, inventory: Inventory) -> bool:
        """Whether `resume` is to move it to the job's device."""
        tensor = leaf.tensor
        if tensor.is_meta or not self.relocates or tensor.device == self.device:
            return tensor.is_meta
        stays = leaf.is_slice or "host" in inventory.forms.get(leaf.entry.name, ())
        return not tensor.is_cpu or (is_models(leaf.owner) and not stays)

    def settings(self) -> dict[str, str]:
        """A text for each setting and fact. Every start of an unedited script gives the same."""
        return self.edits.texts() | self.facts

    def was_in(self, name: str) -> bool:
        """Whether the model and the optimizers were last in that job, in this process."""
        return all(_last_job.get(each) == name for each in (self.model, *self.optimizers.values()))

    def join(self, group: Any) -> None:
        """Collective, unlike the constructor."""
        self.group = ranks = native_communicator(group, self.device)
        sharded = filter(optimizers.is_sharded, self.optimizers.values())
        if any(o.process_group_size > ranks.size or o.device != self.device for o in sharded):
            raise InvalidArgumentError(
                "a DistributedFusedAdam must be on the job's device, with all its ranks in `group`"
            )
        if group is None and ranks.size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
            raise InvalidArgumentError(
                "the launcher started several ranks, which would come back at different steps; "
                "call init_process_group first, or pass their `group`. For a job of its own on "
                "each rank, pass group=gpumemd.create_communicator(size=1)"
            )

    def connect(self, run: Handle) -> None:
        self._run = run
        self.placement = Placement(run, self.device)

    def prepare_new(
        self, name: str, inventory: Inventory, initialize: Callable[[Any], object] | None
    ) -> None:
        """Gives a new job's tensors their device and their first values."""
        blank = [leaf for leaf in inventory.leaves if leaf.tensor.is_meta]
        if blank and initialize is None:
            raise Error(
                f"job {name!r} has no state, and {short_name(blank[0].entry.name)!r} is on the "
                "meta device; pass `initialize`, a function that fills in the model"
            )
        self.first_signature, self.first_groups = full_signature(inventory), inventory.groups
        self.first_training = {name: each.training for name, each in inventory.modules.items()}
        moves.copy_out(
            inventory,
            lambda leaves: self.device if self._is_misplaced(leaves[0], inventory) else None,
        )
        for parameter in inventory.trained:
            if parameter.grad is not None and parameter.grad.device != parameter.device:
                parameter.grad = parameter.grad.to(parameter.device)
        if initialize is not None:
            _initialize(self.model, initialize, inventory, blank)

    def start(self, name: str, inventory: Inventory, dropped: Sequence[bytes] = ()) -> None:
        """Hooks the optimizers. `dropped` is that of the record which was restored."""
        self._name = name
        for each in (self.model, *self.optimizers.values()):
            _last_job[each] = name
        self._hooks = [
            StepHooks(optimizer, self.device, self._before_step, self._take_in_new_state)
            for optimizer in self.optimizers.values()
        ]
        self._growth = Growth(inventory)
        self.edits.start_watching()
        self._strangers = Strangers(self.optimizers)
        self.unlisted.start(each.item for each in self.edits.schedulers)
        self.way_back.note_commit()
        if not self.optimizers:
            self._by_hand = gradients.without_optimizer(self.model, self.device)
        self._choose_probes(inventory)
        for hooks, flags in zip(self._hooks, dropped, strict=False):
            hooks.gradients.dropped = flags
        for order in self.bucket_orders:
            order.watch()

    def _choose_probes(self, inventory: Inventory) -> None:
        for hooks in self._hooks:
            hooks.gradients.choose_probes(inventory.names, inventory.fsdp)
        if self._by_hand is not None:
            self._by_hand.choose_probes(inventory.names, inventory.fsdp)

    def _before_step(self, scaled: bool) -> None:
        if scaled and not self.extras.scalers:
            raise Error("a successor would lose the loss scale; put the scaler in `extra`")
        self.unlisted.check_successor()
        self.late.note_step()
        library.gpumemd_run_before_update(self._run, _torch.current_stream(self.device))

    def _take_in_new_state(self) -> None:
        self._early_scans += 1
        if self._early_scans > _EARLY_SCANS:
            return
        known = {entry.name for entry in self.placement.table.entries}
        self.refresh(
            lambda leaf: leaf.entry.role == abi.STATE_OPTIMIZER and leaf.entry.name not in known
        )

    @collector.paused()
    def refresh(self, is_new: Callable[[Leaf], bool] = lambda _: False) -> Inventory:
        """The slow path: scans the script's objects, moves what it can, and replaces the table."""
        inventory = self.scan()
        self._require_devices(inventory.leaves)
        if self.placement.move_in(inventory, is_new):
            del inventory
            inventory = self.scan()
        self.placement.publish(inventory, self.facts, lambda: self._describe(inventory))
        self._growth.note_scan(inventory, self.placement.origins)
        self._held_gradients = [
            (parameter, leaf.entry.name, leaf.place)
            for parameter in inventory.trained
            if parameter.grad is not None and (leaf := inventory.leaf_of(parameter.grad))
        ]
        # The leaves would keep tensors alive that the script replaces.
        inventory.leaves = []
        self._inventory = inventory
        self._choose_probes(inventory)
        self.late.watch(inventory.parameters)
        if self._strangers is not None:
            self._strangers.watch(inventory.names)
        return inventory

    def _describe(self, inventory: Inventory) -> bytes:
        description = Description(
            *(inventory.skeletons, inventory.forms, inventory.signature, inventory.scratch_buffers),
            layouts={label: each.layout for label, each in inventory.sharded.items()},
            parameters=list(inventory.parameters),
            trained=[inventory.names[id(parameter)] for parameter in inventory.trained],
            modules=list(inventory.modules),
            first_signature=self.first_signature,
            first_training=self.first_training,
            resized=sorted(self.placement.resized),
            on_gpu=self.device.type == "cuda",
            groups=inventory.groups,
            first_groups=self.first_groups,
            settings=self.edits.stored(),
        )
        if description != self._described[0]:
            self._described = description, stored_state.dumps(vars(description))[0]
        return self._described[1]

    def note_description(self, description: Description, pickled: bytes | None) -> None:
        """Takes up the description of the table that was found, and its pickle if that fits it."""
        self._described = (None, b"") if pickled is None else (description, pickled)
        self.first_signature = description.first_signature
        self.first_training = description.first_training
        self.first_groups = description.first_groups
        self.placement.resized = set(description.resized)

    def check_commit(self) -> None:
        self.extras.check_commit()
        self.unlisted.check_commit()
        self.attributes.hooks.check_commit()

    def record(self, more: Mapping[str, Any]) -> bytes:
        """Brings the run's table up to date, and returns the record of a commit, with `more`."""
        if self._by_hand is not None:
            self._by_hand.check_sums()
        by_graph = sum(hooks.gradients.before_commit() for hooks in self._hooks) > 0
        if (current := self._unchanged()) is not None:
            try:
                pickled = self._pickle(*current, more, by_graph, self._pickled_tensors)
                self._growth.note_commit(None)
                return pickled
            except stored_state.TooManyTensorsError:
                pass  # A value has come to hold a tensor, which may fit the table.
        del current
        inventory = self.refresh()
        self._growth.note_commit(inventory)
        return self._pickle(inventory, inventory.watch.values.read(), more, by_graph, float("inf"))

    def _unchanged(self) -> tuple[Inventory, list[Any]] | None:
        """The last scan and the present values, if the table still fits the script's objects."""
        inventory = self._inventory
        if inventory is None:
            return None
        for each in inventory.sharded.values():
            if each.optimizer._list_slices()[1] is not each.slices:
                return None
        self.extras.read_again()
        try:
            if not self._follow(inventory.watch) or self.placement.count_commit():
                return None
            return inventory, inventory.watch.values.read()
        except (LookupError, AttributeError):  # A place is gone.
            return None

    def _follow(self, watched: watch.Watch) -> bool:
        """Returns whether the table fits, once it points at any tensors that were replaced."""
        fingerprint = watched.fingerprint()
        if fingerprint and fingerprint == self._fingerprint:
            return True
        self._fingerprint = 0
        tensors = watched.read_tensors()
        if tensors is None or not self.placement.follow(tensors):
            return False
        self._fingerprint = fingerprint
        return True

    def _pickle(
        self,
        inventory: Inventory,
        values: list[Any],
        more: Mapping[str, Any],
        by_graph: bool,
        tensor_limit: float,
    ) -> bytes:
        flags = inventory.requires_grad()
        if flags != self._requires_grad or any(h.gradients.lacks_probes for h in self._hooks):
            self._requires_grad = flags
            self._choose_probes(inventory)
        trained = inventory.trained
        record = {
            "values": values,
            "requires_grad": flags,
            # A script that captures a graph makes its own gradients, and may count on having none.
            "gradients": bytes(len(trained)) if by_graph else gradients.presence(trained),
            "held_gradients": {
                inventory.names[id(parameter)]: name
                for parameter, name, (container, key) in self._held_gradients
                if parameter.grad is container[key]
            },
            "dropped": [hooks.gradients.dropped for hooks in self._hooks],
            "training": inventory.training(),
            "origins": self.placement.origins.capture(),
            "replaced_containers": self.extras.containers.replaced(),
            "bucket_orders": ddp_buckets.capture(self.bucket_orders),
            "varying": self.edits.varying(),
            "schedulers": self.unlisted.capture(),
            "rates_at_loop": self.way_back.rates_at_loop,
            "untouched": self.way_back.untouched,
            **more,
        }
        pickled, self._pickled_tensors = stored_state.dumps(record, tensor_limit, self.extras.names)
        return stored_state.FORMAT + pickled

    def note_commit(self) -> None:
        self._early_scans = 0
        self.attributes.note_commit()
        self.way_back.note_commit()
        for hooks in self._hooks:
            hooks.gradients.note_commit()
        if self._by_hand is not None:
            self._by_hand.note_commit()
        if self._strangers is not None:
            self._strangers.note_commit()
        reporter.note_commit(self._name)

    @property
    def has_unused_gradients(self) -> bool:
        return any(hooks.gradients.unused for hooks in self._hooks)

    def largest_extra(self) -> str | None:
        states = self.extras.trees | self.extras.states
        if not states.get(ATTRIBUTES, {}).get("entries"):
            states.pop(ATTRIBUTES, None)
        pickle = functools.partial(stored_state.dumps, names=self.extras.names)
        return max(states, key=lambda name: len(pickle(states[name])[0]), default=None)

    def unhook(self) -> None:
        self.unlisted.stop()
        while self._hooks:
            self._hooks.pop().remove()
        if self._by_hand is not None:
            self._by_hand.release()
        if self._strangers is not None:
            self._strangers.remove()
        for order in self.bucket_orders:
            order.release()
        while self.overrides:
            self.overrides.pop().remove()

    def leave_pool(self) -> None:
        """Gives the script's objects copies of all that they have in the pool."""
        if self.placement.has_residents():
            self.placement.require_room_to_leave()
            is_pooled = self.placement.is_pooled
            moves.copy_out(
                self.scan(),
                lambda leaves: leaves[0].tensor.device if is_pooled(leaves[0].tensor) else None,
            )

    def release(self) -> None:
        """Lets go of the native run, and of whatever would keep its pools' leases."""
        reporter.note_close(self._name)
        self._inventory, self._held_gradients = None, []
        self.extras.states = {}
        self.attributes.release()
        self.way_back.release()
        self.placement.release()
        self._run.release()


def _matching(pattern: str, inventory: Inventory) -> list[str]:
    """The table's names of the tensors that a name or a pattern of allow_non_finite stands for."""
    names = {short_name(name): name for name in inventory.names.values() if _is_listed(name)}
    names |= inventory.aliases
    return [
        full
        for name, full in names.items()
        if name == pattern or fnmatch.fnmatchcase(name, pattern)
    ]


def _is_listed(name: str) -> bool:
    return name.startswith(("weights/", "buffers/"))


def _initialize(
    model: torch.nn.Module,
    initialize: Callable[[Any], object],
    inventory: Inventory,
    blank: Sequence[Leaf],
) -> None:
    """Runs `initialize`, which must not overlook the buffers that no state_dict has."""
    were_blank = {id(leaf.tensor) for leaf in blank}
    hidden = [
        (prefix, key, buffer, buffer._version)
        for prefix, key in inventory.scratch_buffers
        if (buffer := inventory.modules[prefix]._buffers[key]) is not None
        and id(buffer) in were_blank
    ]
    with torch.no_grad():
        initialize(model)
    kept = {
        id(parameter)
        for module in inventory.all_modules
        for parameter in module._parameters.values()
    }
    for parameter in inventory.trained:
        name = short_name(inventory.names[id(parameter)])
        if (
            id(parameter) not in kept
            and f"weight {name}" in inventory.signature
            and not _shards.is_sharded(parameter)
        ):
            raise Error(
                f"`initialize` has replaced the parameter {name!r}, so the optimizer would train "
                "the old one; set its values in place"
            )
    for prefix, key, buffer, version in hidden:
        untouched = inventory.modules[prefix]._buffers[key] is buffer and buffer._version == version
        if untouched and buffer.numel() and not buffer.any():
            raise Error(
                f"`initialize` left buffer {prefix + key!r} empty, and no state_dict holds it; "
                "fill it there, or build its module outside the meta device"
            )


def _choose_device(requested: Any, model: torch.nn.Module, given: Iterable[Any]) -> torch.device:
    if requested is None:
        weights = [*model.parameters(), *(p for o in given for p in optimizers.parameters_of(o))]
        devices = [tensor.device for tensor in weights or model.buffers() if not tensor.is_meta]
        requested = next((device for device in devices if device.type != "cpu"), None)
    if requested is None:
        requested = "cuda" if weights and not devices and torch.cuda.is_available() else "cpu"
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


def default_group(given: Iterable[Any]) -> Any:
    """None stands for torch's default group."""
    inner = optimizers.with_inner_ones(
        (str(i), each) for i, each in enumerate(given) if isinstance(each, torch.optim.Optimizer)
    )
    return next((o.process_group for o in inner.values() if optimizers.is_sharded(o)), None)
