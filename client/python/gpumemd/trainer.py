"""The set-up that every training script needs, from one config."""

import contextlib
import dataclasses
import gc
import math
import numbers
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from gpumemd import _log, _native
from gpumemd._collectives import process_group, torch_groups
from gpumemd._resume.batches import Batches
from gpumemd._resume.run import Run
from gpumemd._resume.start import resume
from gpumemd._trainer import environment, ray_actors
from gpumemd._trainer.config import Config, Source
from gpumemd._trainer.replicas import Replicas, is_sharded, parameters_of
from gpumemd.clip_grad import clip_grad_norm_
from gpumemd.communicator import Communicator, create_communicator
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import LossScaler

__all__ = ["Trainer"]

Optimizers = Optimizer | Iterable[Optimizer] | None

_STATE_VERSION = 1
_SCHEDULER_FIELDS = frozenset(("last_epoch", "base_values"))
_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "mean": lambda values: sum(values) / len(values),
    "sum": sum,
    "min": min,
    "max": max,
}


class Trainer:
    """Joins the launcher's ranks, picks this rank's device, and runs the parts of a step.

    Args:
        config: A mapping, or the path of a TOML, JSON or YAML file. docs/trainer.md lists the keys.
        communicator: The ranks to train with, in place of the launcher's.
        resume: The config's setting of that name: a job that survives a kill. See `batches`.
    """

    def __init__(
        self,
        config: Source | Config = None,
        *,
        communicator: Communicator | None = None,
        resume: str | Mapping[str, Any] | None = None,
    ) -> None:
        config = Config.load(config)
        if resume is not None:
            config = Config.load({**vars(config), "resume": resume})
        self.config = config = config.in_effect()
        self.is_ray = ray_actors.in_worker()
        drives = config.ray and not self.is_ray
        self._driver = ray_actors.Driver(config, Trainer) if drives else None
        self.is_ray |= self._driver is not None
        self._owns_communicator = communicator is None or not config.distributed
        self.communicator, self.device = self._join(communicator)
        self.rank, self.world_size = self.communicator.rank, self.communicator.size
        self.local_rank = self.communicator.intra_rank
        self.is_master, self.is_dist = self.rank == 0, self.world_size > 1
        self.precision = environment.choose_precision(config, self.device)
        self.is_mixed = self.precision is not None
        try:
            scaled = self.precision == torch.float16
            self.scaler = LossScaler(**(config.loss_scaler or {}), enabled=scaled)
        except TypeError as error:
            raise InvalidArgumentError(f"loss_scaler has a wrong setting: {error}") from None
        self.steps = 0
        self.job: Run | None = None  # With `resume`, from `start` on.

        self._batches = Batches()
        # The steps and the lineage of a state that was loaded, or of a job that has ended.
        self._origin: tuple[int, str | None] = (0, None)
        # However many optimizers step in one body of a `batches` loop, that is one step.
        self._last_of_body = math.inf
        self._models: list[torch.nn.Module] = []
        self._rate_factors: dict[Optimizer, float] = {}
        self._replicas = Replicas(self.communicator, config)
        self._unscaled: set[Optimizer] = set()
        self._stepped: set[Optimizer] = set()
        if config.seed is not None:
            environment.seed_generators(config.seed)
        if config.detect_anomaly:
            # Under a loss scale, gradients that are not finite are routine.
            torch.autograd.set_detect_anomaly(True, check_nan=not scaled)
        if self.is_master:
            _log.info(self.summary())

    def _join(self, given: Communicator | None) -> tuple[Communicator, torch.device]:
        config = self.config
        if self._driver is not None:
            self._check_size(self._driver.workers)
            return create_communicator(size=1), torch.device("cpu")
        if not config.distributed:
            if os.environ.get("WORLD_SIZE", "1") != "1":
                _log.warning("distributed is off, so each of the launcher's ranks trains alone")
            given = create_communicator(size=1)
        # A torch process group on NCCL uses the current GPU, so that is chosen first if it can be.
        group = process_group.lender_of(given._host) if given else process_group.default_group()
        bound = None if group is None else torch_groups.bound_gpu(group)
        told = os.environ.get("LOCAL_RANK", "")
        device = environment.choose_device(config, int(told), bound) if told.isdecimal() else None
        if device is None and group is not None and config.gpu_ids:
            torch_groups.expect_gpu(f"cuda:{config.gpu_ids[group.rank() % len(config.gpu_ids)]}")
        communicator = given or create_communicator(timeout=config.timeout)
        self._check_size(communicator.size)
        device = device or environment.choose_device(config, communicator.intra_rank, bound)
        for name, value in (config.averaging or {}).items():
            communicator.set_config(name, value)
        if communicator.size > 1:
            communicator._on(device)
        return communicator, device

    def _check_size(self, size: int) -> None:
        if size < self.config.min_world_size:
            raise Error(
                f"the world has {size} ranks, and min_world_size is {self.config.min_world_size}; "
                "start more, as with torchrun --nproc-per-node"
            )

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None and self._owns_communicator:
            self.communicator.abort()
        if failure is not None and self.job is not None:
            self.job.abort()
        self.close()

    def close(self) -> None:
        """Leaves the group and stops Ray, where it was this trainer that joined or started them."""
        if self.job is not None:
            self.job.close()
        self._replicas.close()
        if self._owns_communicator:
            self.communicator.close()
        if self._driver is not None:
            self._driver.close()

    def summary(self) -> str:
        """The environment, as rank 0 logs it."""
        comm, config = self.communicator, self.config
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "host"
        library = comm.backend(self.device) if self.is_dist else "no collectives"
        version = _native.library.gpumemd_version().decode()
        precision = str(self.precision or "off").removeprefix("torch.")
        role = f"the driver of {self._driver.workers} actors" if self._driver else "an actor"
        return "\n  ".join(
            [
                f"Trainer: gpumemd {version}, PyTorch {torch.__version__}, "
                f"Python {platform.python_version()}",
                f"rank {self.rank} of {self.world_size}, node {comm.inter_rank} of "
                f"{comm.inter_size}, {library}",
                f"device: {self.device} ({name})",
                f"mixed precision: {precision}" + ", with a loss scale" * self.scaler.is_enabled(),
                f"seed: {config.seed}; detect_anomaly: {config.detect_anomaly}",
                f"Ray: {role if self.is_ray else 'off'}",
            ]
        )

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Calls `function(trainer, ...)` here, or with `ray` on in each of a new set of actors.

        Returns the results: one, or each rank's.
        """
        if self._driver is None:
            return [function(self, *args, **kwargs)]
        return self._driver.run(lambda trainer: function(trainer, *args, **kwargs))

    def prepare(
        self, model: torch.nn.Module, optimizers: Optimizers = None, batch_size: int | None = None
    ) -> torch.nn.Module:
        """Moves the model to this rank's device and makes it data-parallel. Collective.

        Converts its batch norms, gives it rank 0's state, and scales the optimizers' learning
        rates. `batch_size` is one rank's. Use the model that is returned; it is no wrapper.
        """
        listed = [] if optimizers is None else _listed(optimizers)
        if self._driver is not None:
            raise Error("Ray's driver does not train; prepare inside the function given to run()")
        if self.job is not None:
            raise Error("the job has started; prepare every model before start() or batches()")
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a module, not a {type(model).__name__}")
        if any(model is each for each in self._models) or self._rate_factors.keys() & listed:
            raise InvalidArgumentError("the model or an optimizer is prepared already")
        factor = self._rate_factor(batch_size) if listed else 1.0
        if any(_has_scheduler_at_another_scale(optimizer, factor) for optimizer in listed):
            raise Error(
                "a scheduler was made before prepare(), so it would keep the unscaled learning "
                'rate; make it afterwards, or set lr_scaling to "none"'
            )
        moved = any(parameter.device != self.device for parameter in model.parameters())
        model.to(self.device)
        model = self._replicas.add(model, listed)
        for optimizer in listed:
            if moved and optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # Which moves the state.
            _scale_rates(optimizer, factor)
            self._rate_factors[optimizer] = factor
        if self.config.seed is not None and not self._models and self.rank > 0:
            environment.seed_generators(self.config.seed + self.rank)
        self._models.append(model)
        if self.is_master and factor != 1:
            _log.info(f"learning rates are scaled by {factor:g} ({self.config.lr_scaling} rule)")
        return model

    def _rate_factor(self, batch_size: int | None) -> float:
        config = self.config
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise InvalidArgumentError(f"batch_size is {batch_size!r}; give a number above zero")
        if not config.enabled or config.lr_scaling == "none":
            return 1.0
        ratio = float(self.world_size)
        if config.base_batch_size is not None:
            if batch_size is None:
                raise InvalidArgumentError("base_batch_size is set, so prepare needs a batch_size")
            ratio = self.reduce(batch_size, "sum") / config.base_batch_size
        return ratio if config.lr_scaling == "linear" else math.sqrt(ratio)

    def start(self, extra: Mapping[str, Any] | None = None) -> None:
        """With `resume`, brings all that was prepared, and `extra`, to the job's last step.

        Collective. Only the first call does anything, and `batches` makes it.
        """
        setting = self.config.resume
        if setting is None or self.job is not None:
            return
        if not self._rate_factors:
            raise Error("there is nothing to resume; give prepare() a model and its optimizer")
        options = {"name": setting} if isinstance(setting, str) else dict(setting)
        self._end_iteration()
        if options.get("go_back") is True and not (self.steps or options.get("first_step")):
            raise InvalidArgumentError(
                "resume.go_back is true, but no checkpoint has been loaded to go back to; call "
                "load_state_dict first, or set resume.fresh to start over"
            )
        given = {"group": self.communicator, "first_step": self.steps, "lineage": self._lineage()}
        self.job = resume(
            model=self._models[0] if len(self._models) == 1 else torch.nn.ModuleList(self._models),
            optimizer=list[Any](self._rate_factors),
            extra={"trainer's loss scaler": self.scaler, **(extra or {})},
            **(given | options),
        )
        if self.job._batches.place() == Batches().place():
            self.job._batches.seek(self._batches.place())
        self.steps = self.job.step

    def _lineage(self) -> str | None:
        """Steps that no job has committed are in no lineage."""
        if self.job is not None:
            return self.job.lineage
        steps, lineage = self._origin
        return lineage if steps == self.steps else None

    def batches(
        self, loader: Iterable[Any], steps: int, extra: Mapping[str, Any] | None = None
    ) -> Iterator[Any]:
        """The loader's batches, epoch after epoch, until `steps` steps are done.

        With `resume` it starts the job, goes on from the first batch that the job has not used,
        and commits each step as the loop's body ends. `extra` is as in `gpumemd.resume`.
        """
        self.start(extra)
        return self._iterate(loader, steps)

    def _iterate(self, loader: Iterable[Any], steps: int) -> Iterator[Any]:
        if self.job is None:
            source = self._batches.select(loader, steps)
            while self.steps < steps:
                if (stamped := self._batches.next(source)) is not None:
                    self._end_iteration()
                    self._last_of_body = self.steps + 1
                    try:
                        yield stamped.batch
                        self._end_iteration()
                    finally:
                        self._last_of_body = math.inf
            return
        for batch in self.job.batches(loader, steps):
            yield batch
            self.commit()

    def commit(self) -> None:
        """With `resume`, commits the step, if one was taken. `batches` calls it."""
        self._end_iteration()
        if self.job is not None and self.steps != self.job.step:
            self.job.commit()
            self.steps = self.job.step

    def finish(self) -> None:
        """With `resume`, ends the job and deletes its pools. Collective."""
        if self.job is not None:
            self.commit()
            self._origin = self.steps, self.job.lineage
            self.job.finish()
            self.job = None
            self.config = dataclasses.replace(self.config, resume=None)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """For the forward pass and the loss. Does nothing without mixed precision."""
        if self.precision is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.precision)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate; the next one outside averages the sum."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._replicas.no_sync())
            for optimizer in filter(is_sharded, self._rate_factors):
                stack.enter_context(optimizer.no_sync())  # type: ignore[attr-defined]
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Scales the loss where float16 needs that, and leaves the gradients averaged."""
        self._end_iteration()
        if self._unscaled and self.scaler.is_enabled():
            raise Error("clip_grad has unscaled the gradients; call step or zero_grad first")
        self.scaler.scale(loss).backward(**kwargs)

    def clip_grad(
        self, max_norm: float, optimizers: Optimizers = None, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Clips the true, averaged gradients of these optimizers together; returns their norm."""
        chosen = self._choose(optimizers)
        sharded = [each for each in chosen if hasattr(each, "clip_grad_norm")]
        if sharded and (len(chosen) > 1 or norm_type != 2):
            raise InvalidArgumentError("clip a sharded optimizer by itself, and by the 2-norm")
        self._replicas.ensure_averaged()
        for optimizer in chosen:
            if optimizer not in self._unscaled:
                self.scaler.unscale_(optimizer)
                self._unscaled.add(optimizer)
        # One overflow spoils the joint norm, and so all these gradients.
        self.scaler._share_overflow(chosen)
        if sharded:
            return torch.as_tensor(sharded[0].clip_grad_norm(max_norm))
        return clip_grad_norm_(
            [p for each in chosen for p in parameters_of(each)], max_norm, norm_type
        )

    def step(self, optimizers: Optimizers = None, zero_grad: bool = True) -> None:
        """Steps these optimizers, by default all that were prepared, and clears their gradients."""
        if self.config.resume is not None and self.job is None:
            raise Error("resume is set, so loop over batches(), or use start() and commit()")
        chosen = self._choose(optimizers)
        self._replicas.ensure_averaged()
        for optimizer in chosen:
            self.scaler.step(optimizer)
            self._stepped.add(optimizer)
        for optimizer in chosen if zero_grad else ():
            optimizer.zero_grad()
        # Until then, the gradients of the others need the scale to stay as it is.
        if len(self._stepped) == len(self._rate_factors):
            self._end_iteration()

    def zero_grad(self, optimizers: Optimizers = None) -> None:
        """Drops these optimizers' gradients in place of a step."""
        chosen = self._choose(optimizers)
        for optimizer in chosen:
            optimizer.zero_grad()
        self._unscaled.difference_update(chosen)
        self.scaler._drop(chosen, update=not self._unscaled and not self._stepped)
        self._replicas.expect_new_gradients()

    def _choose(self, optimizers: Optimizers) -> list[Optimizer]:
        chosen = list(self._rate_factors) if optimizers is None else _listed(optimizers)
        if not chosen or not self._rate_factors.keys() >= set(chosen):
            raise InvalidArgumentError("the trainer lacks that optimizer; give it to prepare()")
        if self._stepped.intersection(chosen):
            self._end_iteration()
        return chosen

    def _end_iteration(self) -> None:
        if not self._stepped:
            return
        waiting = [each for each in self._rate_factors if each not in self._stepped]
        self.scaler._update_keeping(waiting)
        self._replicas.expect_new_gradients()
        self._stepped.clear()
        self._unscaled.clear()
        self.steps = int(min(self.steps + 1, self._last_of_body))

    def reduce(self, value: Any, op: str = "mean") -> Any:
        """Combines a number or tensor, or a list, tuple or dict of them, over the ranks.

        `op` is "mean", "sum", "min" or "max". The input stays as it is.
        """
        if op not in _REDUCTIONS:
            raise InvalidArgumentError(f"op is {op!r}; use one of {', '.join(_REDUCTIONS)}")
        if isinstance(value, Mapping):
            reduced = {key: self.reduce(value[key], op) for key in sorted(value, key=repr)}
            return {key: reduced[key] for key in value}
        if isinstance(value, list | tuple):
            items = [self.reduce(item, op) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value, op)
        if not isinstance(value, numbers.Real):
            raise TypeError(f"cannot reduce a {type(value).__name__}; give a number or a tensor")
        own = int(value) if isinstance(value, numbers.Integral) else float(value)
        values = self.communicator.all_gather_object(own)
        if any(isinstance(each, float) and math.isnan(each) for each in values):
            return math.nan
        return _REDUCTIONS[op](values)

    def _reduce_tensor(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            wide, final = torch.promote_types(tensor.dtype, torch.float32), tensor.dtype
        else:
            wide = torch.float64 if op == "mean" else torch.int64
            final = tensor.dtype if op in ("min", "max") else wide
        result = tensor.detach().to(wide, copy=True)
        return (self.communicator.all_reduce(result, op) if self.is_dist else result).to(final)

    def barrier(self) -> None:
        """Returns once every rank has come here."""
        self.communicator.barrier()

    def sync_devices(self) -> None:
        """Waits for all work on this rank's GPU, and raises if a peer has died meanwhile."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.communicator.synchronize()

    def state_dict(self) -> dict[str, Any]:
        """The prepared models and optimizers, the loss scale, `steps` and the place in the data."""
        self._end_iteration()
        return {
            "version": _STATE_VERSION,
            "steps": self.steps,
            "lineage": self._lineage(),
            "batches": (self.job or self)._batches.place(),
            "scaler": self.scaler.state_dict(),
            "models": [model.state_dict() for model in self._models],
            "optimizers": [optimizer.state_dict() for optimizer in self._rate_factors],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after `prepare`, on every rank. Learning rates follow a changed world size."""
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise InvalidArgumentError(
                f"this is no Trainer's state of version {_STATE_VERSION}; check the file"
            )
        if self.job is not None:
            raise Error("the job has started; load a checkpoint before start() or batches()")
        saved = len(state["models"]), len(state["optimizers"])
        if saved != (len(self._models), len(self._rate_factors)):
            raise InvalidArgumentError(
                f"the state has {saved[0]} models and {saved[1]} optimizers, and the trainer "
                f"{len(self._models)} and {len(self._rate_factors)}; prepare the same ones first"
            )
        self._end_iteration()
        for model, its in zip(self._models, state["models"], strict=True):
            model.load_state_dict(its)
        for (optimizer, factor), its in zip(
            self._rate_factors.items(), state["optimizers"], strict=True
        ):
            optimizer.load_state_dict(its)
            _scale_rates(optimizer, factor, new_groups=False)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]
        self._origin = self.steps, state.get("lineage")  # Release 0.1.0 saved none.
        self._batches.seek(state["batches"])


def _listed(optimizers: Any) -> list[Optimizer]:
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    if not all(isinstance(each, Optimizer) for each in listed):
        raise TypeError("expected an optimizer, or a list of them")
    return list(dict.fromkeys(listed))


def _has_scheduler_at_another_scale(optimizer: Optimizer, factor: float) -> bool:
    """A checkpoint brings "initial_lr" too, so the scheduler itself must be found."""
    groups = optimizer.param_groups
    differs = any("initial_lr" in g and g.get("lr_factor", 1) != factor for g in groups)
    if factor == 1 or not differs:
        return False
    gc.collect()  # Or one that only a cycle holds might be found on some ranks alone.
    # It is held by the scheduler or by that object's dict. timm's have base_values.
    holders = (
        x if type(x) is dict else getattr(x, "__dict__", {}) for x in gc.get_referrers(optimizer)
    )
    return any(
        each.get("optimizer") is optimizer and not _SCHEDULER_FIELDS.isdisjoint(each)
        for each in holders
    )


def _scale_rates(optimizer: Optimizer, factor: float, new_groups: bool = True) -> None:
    """Each group notes its factor, so that one from a checkpoint is not scaled twice."""
    for group in optimizer.param_groups:
        if not new_groups and "lr_factor" not in group:
            continue
        change, group["lr_factor"] = factor / group.get("lr_factor", 1), factor
        for key in ("lr", "initial_lr") if change != 1 else ():
            if group.get(key) is not None:
                group[key] = group[key] * change
