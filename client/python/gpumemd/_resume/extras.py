"""The objects in `extra`, sorted by how their state is reached."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from gpumemd._resume import containers, generators, modules, parts, trees
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import LossScaler

_SCALER_TENSORS = ("_scale", "_growth_tracker")
_SCALER_SETTINGS = ("_growth_factor", "_backoff_factor", "_growth_interval")
MODULE_STATE = "._extra_state"
# The name of the state that has the modules' plain attributes.
ATTRIBUTES = "._attributes"


class Access(NamedTuple):
    """How to read an object's state, and how to put it back."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _has_state(item: object) -> bool:
    """It asks the class, since a dict with its items as attributes may answer to any name."""
    has_methods = hasattr(type(item), "state_dict") and hasattr(type(item), "load_state_dict")
    return (has_methods and not isinstance(item, type)) or generators.is_generator(item)


def _is_group(item: object) -> bool:
    return isinstance(item, tuple) and any(map(_has_state, item))


def _state_of(item: Any) -> Any:
    state = parts.state_of(item)
    return copy.copy(state) if state is item else state  # Of `item`, a record has only the name.


def _nested_objects(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Those in its containers, and the schedulers that another keeps whole in its state."""
    roots = {name: item for name, item in extra.items() if isinstance(item, dict | list | tuple)}
    inside = containers.walk(roots, _has_state)
    waiting = deque(("/".join(map(str, p)), item) for _, p, item in inside if _has_state(item))
    for name, item in extra.items():
        waiting += _inner_schedulers(name, item)
    found: dict[str, Any] = {}
    known = set(map(id, extra.values()))
    while waiting:
        name, item = waiting.popleft()
        if id(item) not in known:
            known.add(id(item))
            while name in found or name in extra:
                name += "'"
            found[name] = item
            waiting += _inner_schedulers(name, item)
    return found


def _inner_schedulers(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    for key, value in getattr(item, "__dict__", {}).items() if _has_state(item) else ():
        if isinstance(value, LRScheduler):
            state = item.state_dict()
            # The state of timm's plateau lacks its inner scheduler's count of bad epochs.
            is_timms = type(item).__module__.startswith("timm.")
            if is_timms or (isinstance(state, dict) and state.get(key) is value):
                yield f"{name}/{key}", value


class Extras:
    """
    Attributes:
        given: `extra` itself.
        objects: The same, and the objects with a state that those hold, named by their paths.
        names: By id, the objects that a commit's record only names. See `find`.
        modules, optimizers: Those that are kept as the model and its optimizers are.
        trees: The dicts and bare tensors, which are read where they are.
        scalers: For each loss scaler, its attributes and which of them are tensors. Its own
            state_dict would wait for the GPU.
        states: What the objects in `access` gave when they were last asked.
    """

    def __init__(self, extra: Mapping[str, Any]) -> None:
        self.given = dict(extra)
        self._scripts_dict = extra if isinstance(extra, dict) else {}
        self.objects = self.given | _nested_objects(self.given)
        self.names: dict[int, str] = {}
        self._named: dict[str, Any] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.trees: dict[str, Any] = {}
        self.scalers: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {}
        self.access: dict[str, Access] = {}
        self.states: dict[str, Any] = {}
        self._own_access: dict[str, Access] = {}
        self._attributes: dict[str, Access] = {}
        self._mirrored: set[str] = set()
        self.schedulers = {
            name: item for name, item in self.objects.items() if isinstance(item, LRScheduler)
        }
        for name, item in self.objects.items():
            self._sort(name, item)
            if name not in self.trees:
                self._name(f"extra[{name!r}]", item)
        self.containers = containers.Containers(self.trees, _has_state)

    def _name(self, name: str, item: object) -> None:
        self._named[name] = item
        self.names.setdefault(id(item), name)

    def include(self, model: torch.nn.Module, optimizers: Mapping[str, Any]) -> None:
        """Takes the job's other objects, to which a state may refer, and their generators."""
        self._name("the model", model)
        for label, optimizer in optimizers.items():
            self._name(f"optimizer {label}", optimizer)
            for key, item in vars(optimizer).items():
                if generators.is_generator(item) and id(item) not in self.names:
                    self._sort(f"{key} of optimizer {label}", item)
                    self._name(f"{key} of optimizer {label}", item)

    def include_attributes(self, access: Access) -> None:
        self._attributes = {ATTRIBUTES: access}

    def find(self, name: str) -> Any:
        """The script's own object for a name in a record."""
        if name not in self._named:
            raise Error(
                f"the job's state refers to {name}, which this script has not given to resume; "
                "build it as it was, use another name, or pass `fresh` to start over"
            )
        return self._named[name]

    def copied(self, state: Any) -> Any:
        """A deep copy that still refers to the script's own objects."""
        return copy.deepcopy(state, {id(each): each for each in self._named.values()})

    def _sort(self, name: str, item: Any) -> None:
        if isinstance(item, GradScaler) and item.is_enabled():
            self.scalers[name] = vars(item), _SCALER_TENSORS
            self._own_access[name] = Access(
                lambda: {key: getattr(item, key) for key in _SCALER_SETTINGS}, vars(item).update
            )
        elif isinstance(item, LossScaler) and item.is_enabled():
            self.scalers[name] = vars(item), ("_state",)
            self._own_access[name] = Access(
                lambda: item._options, lambda options: item._set_options(*options.values())
            )
        elif isinstance(item, torch.nn.Module):
            self.modules[name] = item
        elif isinstance(item, torch.optim.Optimizer):
            self.optimizers[name] = item
        elif generators.is_generator(item):
            self._own_access[name] = Access(
                partial(generators.get_state, item), partial(generators.set_state, item)
            )
        elif hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
            self._own_access[name] = Access(partial(_state_of, item), item.load_state_dict)
        elif isinstance(item, dict | list) or trees.fits_table(item) or _is_group(item):
            self.trees[name] = item
        else:
            raise InvalidArgumentError(
                f"extra[{name!r}] is a {type(item).__name__}; give a dict, a list, a tensor, a "
                "random generator, or an object with state_dict and load_state_dict"
            )

    def place_scalers(self, device: torch.device) -> None:
        """Makes the tensors that a scaler would make at its first use."""
        for name in self.scalers:
            scaler = self.objects[name]
            if isinstance(scaler, LossScaler):
                scaler._place(device)
            elif scaler._scale is None:
                scaler._lazy_init_scale_growth_tracker(device)

    def start_reading(self, named_modules: Iterable[tuple[str, torch.nn.Module]]) -> None:
        """Reads all states anew, with the extra state of those modules."""
        self.access = dict(self._own_access)
        for prefix, module in named_modules:
            if modules.has_extra_state(module):
                access = Access(module.get_extra_state, module.set_extra_state)
                self.access[prefix.removesuffix(".") + MODULE_STATE] = access
        self.access |= self._attributes  # Last, so that any other name of a tensor comes first.
        self.states = {name: access.read() for name, access in self.access.items()}
        self._mirrored = {name for name, state in self.states.items() if trees.holds_tensor(state)}
        for name in self._mirrored:
            self.states[name] = trees.mirror(None, self.states[name])

    def read_again(self) -> None:
        """Keeps the containers of `states` that hold tensors, so that a Watch can follow them."""
        for name, access in self.access.items():
            state = access.read()
            mirrored = name in self._mirrored
            self.states[name] = trees.mirror(self.states[name], state) if mirrored else state

    def kinds(self) -> dict[str, str]:
        """Each object's class. It leaves out modules, since compiling one changes its class."""
        items = (pair for pair in self.objects.items() if pair[0] not in self.modules)
        return {f"extra[{name!r}]": f"a {type(item).__name__}" for name, item in items}

    def check_commit(self) -> None:
        for name, item in self._scripts_dict.items():
            if name not in self.given or self.given[name] is not item:
                raise Error(
                    f"extra[{name!r}] was assigned after gpumemd.resume, which a successor would "
                    'miss; keep what you assign in a dict inside it, as in extra={"state": state}'
                )
        for name in self.scalers:
            scaler = self.objects[name]
            own = isinstance(scaler, LossScaler)
            if scaler._in_iteration if own else scaler._per_optimizer_states:
                raise Error("a successor would miss scaler.update(); call it before run.commit()")

    def forget_iteration(self) -> None:
        """Drops what the scalers know of a step that was interrupted."""
        for name in self.scalers:
            scaler = self.objects[name]
            if isinstance(scaler, LossScaler):
                scaler._found_inf, scaler._stepped = {}, set()
            else:
                scaler._per_optimizer_states.clear()
