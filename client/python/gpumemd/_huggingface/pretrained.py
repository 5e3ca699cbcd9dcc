"""from_pretrained, with the weights in a pool that all processes of the node share.

transformers does everything but one step, that which reads the checkpoint into a model on the
meta device. The first process runs that step on the CPU, and publishes its outcome. All then give
their model the pool's tensors, and transformers goes on to tie weights, make buffers and
initialise whatever the checkpoint lacks.
"""

import contextvars
import dataclasses
import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from gpumemd import _log, _native, _torch
from gpumemd._huggingface import conversions, warm_up
from gpumemd._resume import collector
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.pool import CACHE_LABEL, SOURCE_LABEL, Pool, open_shared

# The pool's tensor that has, as JSON, all else that the step has found out.
_RECORD = "gpumemd/record"
# With any of these, the weights would not be whole tensors of the files on one device.
_REFUSED = (
    *("device_map", "max_memory", "offload_folder", "state_dict", "gguf_file"),
    *("quantization_config", "tp_plan", "tp_size", "distributed_config", "device_mesh"),
)
# These parts of a configuration have no bearing on the weights.
_INCIDENTAL = ("_name_or_path", "use_cache")


@dataclasses.dataclass
class _Request:
    device: torch.device
    ttl: float | None
    is_served: bool = False
    warming_up: list[threading.Thread] | None = None


_request: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("request", default=None)
# While transformers builds a model, it changes the default dtype and some functions for the whole
# process. Two threads would also share one writer's lease, and both would load.
_lock = threading.RLock()


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: Any = "auto",
    ttl: float | None = 3600.0,
    **options: Any,
) -> Any:
    """Returns what `model_class.from_pretrained` would, with the weights in a shared pool.

    The first process loads them, and others map them. They cannot be written: see
    `gpumemd.unshare`. Buffers, and weights that the checkpoint lacks, are each process's own.

    Args:
        model_class: A model class of transformers, or one such as AutoModelForCausalLM.
        name_or_path: A model of the hub, or a folder.
        device: "cpu", "cuda" or "cuda:N". By default it is PyTorch's default device.
        dtype: As in transformers.
        ttl: The seconds for which a new pool stays once no process holds it, or None for no
            limit. The daemon deletes it sooner if it needs the memory.
        options: Those of transformers.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise InvalidArgumentError(
            f"{model_class!r} is no model class; pass one such as AutoModelForCausalLM first"
        )
    for option in _REFUSED:
        if options.get(option) is not None:
            raise InvalidArgumentError(
                f"a shared model is whole and unquantized on one `device`, so it takes no "
                f"`{option}`; leave that out, or use transformers' own from_pretrained"
            )
    if dtype == "auto" and options.get("torch_dtype") is not None:
        dtype = options.pop("torch_dtype")
    request = _Request(_parse_device(device), ttl)
    token = _request.set(request)
    try:
        placed = options | {"device_map": {"": request.device}}
        with _lock, collector.paused():  # A full collection takes longer than all the rest.
            _intercept()
            result = model_class.from_pretrained(name_or_path, dtype=dtype, **placed)
    finally:
        _request.reset(token)
        for thread in request.warming_up or ():
            thread.join()
    if not request.is_served:
        raise Error(
            f"{model_class.__name__} does not load its weights as PreTrainedModel does, so they "
            "cannot be shared; use its own from_pretrained"
        )
    return result


def _parse_device(given: Any) -> torch.device:
    given = torch.get_default_device() if given is None else given
    try:
        device = torch.device("cpu" if given == "host" else given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f'cannot load on {given!r}; use "cpu", "cuda" or "cuda:N"')
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise Error(f'PyTorch sees no {device}; check nvidia-smi, or use "cpu"', "NOT_FOUND")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@functools.cache
def _intercept() -> None:
    """Outside our from_pretrained the step stays as it was."""
    stock = getattr(PreTrainedModel, "_load_pretrained_model", None)
    if stock is None or not hasattr(transformers.modeling_utils, "LoadStateDictConfig"):
        raise Error("this transformers loads models in another way; use 5.27, as tested")

    @functools.wraps(stock)
    def step(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *rest: Any,
        **named: Any,
    ) -> Any:
        request = _request.get()
        # An adapter comes with the keys to expect, and is the process's own.
        if request is None or rest or named.get("expected_keys") is not None:
            return stock(model, state_dict, checkpoint_files, load_config, *rest, **named)
        request.is_served = True
        return _share(request, stock, model, checkpoint_files, load_config), None

    PreTrainedModel._load_pretrained_model = staticmethod(step)  # type: ignore[method-assign, assignment, unused-ignore]
    torch.nn.modules.module.register_module_module_registration_hook(_begin_model)


def _begin_model(module: Any, _name: str, _part: Any) -> None:
    """A model gets its first part as soon as its dtype and its kind of attention are settled.

    That is the earliest time for the GPU's warm-up, which then runs beside all the rest.
    """
    request = _request.get()
    if request is not None and request.warming_up is None and isinstance(module, PreTrainedModel):
        request.warming_up = warm_up.start(request.device, module.config)
        conversions.build_table()


def _share(
    request: _Request, stock: Callable[..., Any], model: Any, files: Sequence[str], config: Any
) -> Any:
    """Stands in for the step, and returns its LoadStateDictInfo."""
    start, source, verb = time.monotonic(), str(config.pretrained_model_name_or_path), "mapped"
    if config.hf_quantizer is not None:
        raise InvalidArgumentError(
            f"{source!r} is quantized, and such weights cannot be shared; use transformers' own "
            "from_pretrained, or gpumemd.load for the tensors alone"
        )
    identity = _identify(files)

    def fill(pool: Pool) -> None:
        nonlocal verb
        verb = "loaded"
        try:
            info, _ = stock(model, None, files, dataclasses.replace(config, device_map=None))
            _store(pool, model, info, config)
            if _identify(files) != identity:
                raise Error(f"{source!r} changed while it was being read; try again", "ABORTED")
        except BaseException:
            pool.delete()  # A traceback keeps the lease, which would hold up all others.
            raise

    key = _key(request, model, config, identity)
    labels = {CACHE_LABEL: "", SOURCE_LABEL: key, "model": ascii(source)[1:-1][-200:]}
    name = f"huggingface/{model.config.model_type}-{key}"
    pool = open_shared(name, request.device, fill, True, labels=labels, ttl=request.ttl)
    with pool:
        tensors = pool.tensors()
    info = _install(model, tensors, config)
    size = sum(each.nbytes for each in tensors.values()) / 2**20
    _log.info(
        f"{verb} {source!r} in {time.monotonic() - start:.2f} s: {size:,.0f} MiB in pool "
        f"{name!r} on {pool.device}"
    )
    return info


def _identify(files: Sequence[str]) -> list[tuple[int, ...]]:
    """A file's time of change cannot be set back, as its time of modification can."""
    stats = map(os.stat, files)
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]


def _key(request: _Request, model: Any, config: Any, identity: object) -> str:
    """A hash of all that decides what the pool holds, and where."""
    device = request.device
    settings = json.loads(model.config.to_json_string(use_diff=False))
    facts = (
        identity,
        "host" if device.type == "cpu" else torch.cuda.get_device_properties(device).uuid,
        transformers.__version__,
        type(model).__qualname__,
        _essential(settings),
        config.dtype,
        sorted(config.dtype_plan.items()),
        [_describe(each) for each in config.weight_mapping or ()],
        [(name, t.dtype, t.shape) for name, t in _tensors_of(model).items()],
    )
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:24]


def _describe(conversion: Any) -> object:
    """Besides transformers' own, there are those of `key_mapping` and those that a script adds."""
    steps = [(type(each), vars(each)) for each in getattr(conversion, "operations", ())]
    # Another object's text may have its address, which would keep processes from sharing.
    names = json.dumps(steps, default=lambda x: getattr(x, "__qualname__", type(x).__qualname__))
    return repr(conversion), names


def _essential(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _essential(value) for key, value in settings.items() if key not in _INCIDENTAL}


def _tensors_of(model: Any) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
    for name in tensors:
        if name.endswith("_extra_state"):
            raise InvalidArgumentError(
                f"{name!r} is no weight or buffer, so the model cannot be shared; use "
                "transformers' own from_pretrained"
            )
    return tensors


def _store(pool: Pool, model: Any, info: Any, config: Any) -> None:
    """Copies what the step has given the model into the pool."""
    absent = info.missing_and_mismatched()
    loaded = {name: t.detach() for name, t in _tensors_of(model).items() if name not in absent}
    for name, tensor in loaded.items():
        _torch.require_plain(tensor, repr(name))
        if not tensor.is_cpu:
            raise Error(f"{name!r} was not loaded; DeepSpeed and FSDP cannot load a shared model")
    firsts: dict[tuple[Any, ...], str] = {}
    homes = {
        name: firsts.setdefault((t.data_ptr() or name, t.dtype, t.shape, t.stride()), name)
        for name, t in loaded.items()
    }
    # Some checkpoints have a tied weight twice.
    for target, source in model.all_tied_weights_keys.items():
        if target in loaded and source in loaded and _are_same(loaded[target], loaded[source]):
            homes[target] = homes[source]
    used = {id(each) for each in getattr(model, "_weight_conversions", None) or ()}
    record = {
        "homes": homes,
        "conversions": [
            i for i, each in enumerate(config.weight_mapping or ()) if id(each) in used
        ],
        "info": vars(info),
    }
    if info.conversion_errors or info.error_msgs:  # They may be no fault of the files.
        problem = next(iter([*info.conversion_errors.values(), *info.error_msgs]))
        raise Error(f"transformers could not convert the checkpoint: {problem}")
    stored = {name: loaded[name] for name in homes.values()}
    text = bytearray(json.dumps(record, default=sorted).encode())
    stored[_RECORD] = torch.frombuffer(text, dtype=torch.uint8)
    specs = [
        _native.Spec(name, t.dtype, t.shape, torch.empty_like(t, device="meta").stride())
        for name, t in stored.items()
    ]
    for name, home in pool._get_or_create(specs).items():
        home.copy_(stored[name])


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def _install(model: Any, tensors: dict[str, torch.Tensor], config: Any) -> Any:
    """Leaves the model as the step would have, and returns its LoadStateDictInfo."""
    record = json.loads(bytes(tensors.pop(_RECORD).tolist()))
    for name, home in record["homes"].items():
        path, _, key = name.rpartition(".")
        module, value = model.get_submodule(path), tensors[home]
        # A forward pass may write to a buffer, as batch norm does.
        if key in module._buffers:
            value = value.clone()
        else:
            value = torch.nn.Parameter(value, value.is_floating_point())
        value._is_hf_initialized = True  # type: ignore[attr-defined]
        setattr(module, key, value)
    # save_pretrained undoes these.
    model._weight_conversions = [config.weight_mapping[i] for i in record["conversions"]]
    info = record["info"]
    info["mismatched_keys"] = [
        (key, *map(torch.Size, rest)) for key, *rest in info["mismatched_keys"]
    ]
    info |= {field: set(keys) for field, keys in info.items() if field.endswith("_keys")}
    return transformers.utils.loading_report.LoadStateDictInfo(**info)
