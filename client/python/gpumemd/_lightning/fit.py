"""One call of trainer.fit() under a job: its commits, and its way back to the last of them.

A commit follows each batch that ends with an update, each validation, and each epoch's end. A
successor starts as an unbroken run does, up to on_train_start. It then takes the job's state, and
does the rest of the commit's epoch with Lightning's own loop.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpumemd import _log
from gpumemd._lightning.checkpoints import Checkpoints, savers_of
from gpumemd._lightning.counters import Counters
from gpumemd._lightning.data import Data
from gpumemd._lightning.hooks import Hooks
from gpumemd._lightning.metrics import Metrics
from gpumemd._lightning.package import module_of
from gpumemd._lightning.undo import undoing
from gpumemd._resume import generators, step_hooks
from gpumemd._resume.overrides import Override
from gpumemd._resume.run import Run
from gpumemd._resume.start import resume
from gpumemd.errors import Error, InvalidArgumentError

# What a commit follows.
_BATCH, _VALIDATION, _EPOCH = "batch", "validation", "epoch"
_CPU = torch.device("cpu")
_UPDATES_BEFORE_WARNING = 100


class _State:
    """The item of `extra` that has all of Lightning's state. A successor's is put in `found`."""

    def __init__(self) -> None:
        # `resume` leaves a scheduler to the object of `extra` that holds it.
        self.callbacks: list[Any] = []
        self.latest: dict[str, Any] | None = None
        self.found: dict[str, Any] | None = None
        # allow_non_finite exempts this item, as a metric may be NaN, and has to match a tensor.
        self._placeholder = torch.zeros(1, device=_CPU)

    def state_dict(self) -> dict[str, Any]:
        return {"placeholder": self._placeholder, "fit": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # `resume` records the state again if it came from a snapshot, or has been edited.
        self.latest = self.found = state["fit"]


class Fit:
    """It changes nothing until `start`, which Lightning's tuner never reaches."""

    def __init__(self, trainer: Any, name: str, options: dict[str, Any], names_file: bool) -> None:
        self.run: Run | None = None
        self.is_over = False
        self.checkpoints = Checkpoints(trainer, name, names_file, options.get("go_back"))
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._name, self._options = name, options
        self._counters = Counters(trainer)
        self._first_counters = self._counters.capture()
        self._sigterm: type[BaseException] = module_of(
            trainer, "utilities.exceptions"
        ).SIGTERMException
        self._state = _State()
        self._overrides: list[Override] = []
        self._final_lineage: str | None = None
        self._is_past_commits = False
        self._at_epoch_start: dict[str, Any] | None = None
        self._has_validated = self._has_saved = self._has_pending_gradients = False
        self._uncommitted_updates = 0
        self._stepped: set[int] = set()
        self._step_hooks: list[Any] = []

    def start(self, data: Data, derived_folders: list[Any]) -> None:
        """Call it in on_fit_start, once the optimizers exist."""
        trainer, loop = self._trainer, self._loop
        has_parameter = module_of(trainer, "utilities.signature_utils").is_param_in_hook_signature
        if has_parameter(trainer.lightning_module.training_step, "dataloader_iter", explicit=True):
            raise InvalidArgumentError(
                "a training_step that takes `dataloader_iter` has no place in the data to resume "
                "at; have it take `batch`"
            )
        self._data, self._derived_folders = data, derived_folders
        self._device = trainer.strategy.root_device
        # Noted now, since StochasticWeightAveraging removes them after loading a checkpoint.
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._overrides = [
            Override(loop, "run", self._run),
            Override(loop, "on_run_start", self._start_training),
            Override(loop, "on_advance_end", self._end_epoch),
            Override(loop, "on_run_end", self._end_training),
            Override(loop.epoch_loop, "advance", self._train_batch),
            Override(loop.epoch_loop, "on_advance_end", self._validate),
        ]
        self._overrides += (
            Override(s, "file_exists", self.checkpoints.file_exists) for s in savers_of(trainer)
        )

    def _run(self, run_loop: Callable[[], None]) -> None:
        run_loop()
        if self.run is None and self._trainer.ckpt_path:
            # By the checkpoint, training is over. The job may still have an epoch to end.
            self._open()
            if self._state.found is None:
                self.close()
            else:
                self._counters.restore(self._first_counters)
                run_loop()

    def _start_training(self, call_hooks: Callable[[], None]) -> None:
        if self.run is None:
            call_hooks()
            self._open()
        else:
            with self._undoing():
                call_hooks()
        found, self._state.found = self._state.found, None
        if found is not None:
            after = self._restore(found)
            del found  # It may be as large as the model, and the next commit replaces it.
            if after != _EPOCH:
                self._finish_epoch(after)

    def _open(self) -> None:
        trainer, options = self._trainer, dict(self._options)
        self._hooks, self._metrics = Hooks(trainer, self._derived_folders), Metrics(trainer)
        self._state.callbacks = [c for c in trainer.callbacks if hasattr(c, "_swa_scheduler")]
        self._optimizers = [o for o in trainer.optimizers if type(o).__name__ != "_MockOptimizer"]
        later = (config.scheduler for config in trainer.lr_scheduler_configs)
        self._schedulers += [s for s in later if all(s is not each for each in self._schedulers)]
        extra: dict[str, Any] = {"lightning": self._state, **self._hooks.averages}
        extra |= {f"scheduler {n}" if n else "scheduler": s for n, s in enumerate(self._schedulers)}
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            extra["scaler"] = scaler
        given = options.pop("extra", None) or {}
        if taken := sorted(extra.keys() & given.keys()):
            raise InvalidArgumentError(f"the job has its own extra[{taken[0]!r}]; use another name")
        self._extra = extra | given
        exempt = options.get("allow_non_finite", ())
        exempt = [exempt] if isinstance(exempt, str) else list(exempt)
        options["allow_non_finite"] = [*exempt, "extra/lightning/*"]
        options |= self.checkpoints.options()
        model = trainer.strategy.model
        self.run = run = resume(self._name, model, self._optimizers, self._extra, **options)
        # Schedulers do step after a commit, and a successor repeats that.
        run._job.late.guess = False
        self._found_generators = generators.capture(self._device)
        if self._state.found is not None:
            self.checkpoints.restore(self._state.found["checkpoints"], run.step)
        elif run.resumed and run.step and not trainer.ckpt_path:
            raise Error(
                f"job {self._name!r} has done no step since it started from a checkpoint; pass "
                "that ckpt_path again, or fresh=True to start over"
            )
        if not trainer.lightning_module.automatic_optimization:
            self._step_hooks = [
                optimizer.register_step_post_hook(lambda each, *_: self._stepped.add(id(each)))
                for optimizer in self._optimizers
            ]

    def _time_limits(self) -> list[float | None]:
        timer = module_of(self._trainer, "callbacks").Timer
        return [each._duration for each in self._trainer.callbacks if isinstance(each, timer)]

    def _commit(self, after: str) -> None:
        trainer, run = self._trainer, self.run
        # StochasticWeightAveraging's pass for the batch norms cannot be entered in the middle.
        self._is_past_commits |= self._loop._skip_backward
        if run is None or self._is_past_commits:
            return
        if after == _EPOCH:
            self._data.end_epoch()
        self._state.latest = {
            "after": after,
            "ranks": trainer.world_size,
            # Lightning steps no plateau scheduler in the epoch that a checkpoint has started.
            "restarting": self._loop.restarting and after != _EPOCH,
            # A job that has been told to stop goes on only with another time limit.
            "stop": self._time_limits() if trainer.should_stop else None,
            # DDP shares rank 0's buffers before a forward pass, but not after a validation.
            "shares buffers": vars(trainer.strategy.model).get("require_forward_param_sync"),
            # In tuples, which a commit does not search for tensors again.
            "loop": (self._counters.capture(), self._at_epoch_start),
            "checkpoints": self.checkpoints.capture(),
            "data": self._data.capture(),
            "metrics": self._metrics.capture(),
            "hooks": self._hooks.capture(),
        }
        run.commit()
        self._uncommitted_updates = 0
        if self._has_saved and self._options.get("host_copies", True):
            # Or that checkpoint, which has no place in the data, could be newer than any copy.
            self._has_saved = False
            with contextlib.suppress(Error):  # The model has diverged, which has been logged.
                run.protect()

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        before = trainer.global_step
        self._stepped.clear()
        advance(fetcher)
        # A manual loop may step its optimizers in a way that global_step does not count.
        has_updated = bool(self._stepped) if self._step_hooks else trainer.global_step != before
        self._has_pending_gradients = not has_updated or self._is_accumulating()
        if not self._has_pending_gradients:
            self._commit(_BATCH)
        elif has_updated:
            self._uncommitted_updates += 1
            if self._uncommitted_updates == _UPDATES_BEFORE_WARNING:
                _log.warning(
                    f"job {self._name!r} cannot commit, since each batch leaves gradients for an "
                    "optimizer that did not step; if those are not needed, drop them with "
                    "zero_grad() at the end of training_step"
                )

    def _is_accumulating(self) -> bool:
        """Under manual optimisation, whether an optimizer has gradients and has not stepped."""
        waiting = (each for each in self._optimizers if id(each) not in self._stepped)
        return bool(self._step_hooks) and any(
            step_hooks._hooked[id(optimizer)].gradients.unused for optimizer in waiting
        )

    def note_epoch_start(self) -> None:
        self._at_epoch_start = generators.capture(self._device)

    def note_validation(self) -> None:
        self._has_validated = True

    def _validate(self, validate_if_due: Callable[[Any], None], fetcher: Any) -> None:
        self._has_validated = False
        with self._also_on_sigterm(self._commit_validation):
            validate_if_due(fetcher)

    def _commit_validation(self) -> None:
        if self._has_validated and not self._has_pending_gradients:
            self._commit(_VALIDATION)

    @contextlib.contextmanager
    def _also_on_sigterm(self, commit: Callable[[], None]) -> Iterator[None]:
        """Commits after the block, also if Lightning answers a SIGTERM at its end."""
        try:
            yield
        except self._sigterm:
            commit()
            raise
        commit()

    def _end_epoch(self, end_epoch: Callable[[], None]) -> None:
        with self._also_on_sigterm(self._commit_epoch):
            end_epoch()

    def _commit_epoch(self) -> None:
        # Lightning drops gradients that are left over, but a manual loop may still use them.
        self._stepped.clear()
        if not (self._has_pending_gradients and self._is_accumulating()):
            self._commit(_EPOCH)

    def _end_training(self, call_hooks: Callable[[], None]) -> None:
        self.close()  # First, since weight averaging and the like now overwrite the model.
        call_hooks()

    def _undoing(self) -> contextlib.AbstractContextManager[None]:
        """For hooks that run again after the job's tensors have been restored."""
        modules = (each for each in self._extra.values() if isinstance(each, torch.nn.Module))
        roots = [self._trainer.lightning_module, *modules]
        return undoing(roots, self._optimizers, self._schedulers)

    def _restore(self, found: dict[str, Any]) -> str:
        """Returns what the training goes on after."""
        trainer, data, hooks = self._trainer, self._data, self._hooks
        (counters, self._at_epoch_start), in_epoch = found["loop"], found["after"] != _EPOCH
        self._counters.restore(counters)
        with self._undoing():
            data.make_loaders(found["data"])
            hooks.restore(found["hooks"])
            self._metrics.restore(found["metrics"])
            hooks.start_averaging(found["hooks"])
            data.set_epoch(trainer.current_epoch - (not in_epoch))
            if in_epoch:
                self._repeat_epoch_start()
            hooks.restore(found["hooks"])
            hooks.restart_waiting(found["hooks"])
            hooks.restore(found["hooks"])
        assert self.run is not None
        self.run._job.way_back.undo()
        self._counters.restore(counters)
        self._metrics.restore(found["metrics"])
        is_same_place = self._seek(found, in_epoch)
        self._loop._restarting = found["restarting"]
        trainer.should_stop = found["stop"] == self._time_limits()
        if found["shares buffers"] is not None and trainer.world_size == found["ranks"]:
            trainer.strategy.model.require_forward_param_sync = found["shares buffers"]
        generators.restore(self._found_generators, self._device)
        return str(found["after"]) if is_same_place else _VALIDATION

    def _repeat_epoch_start(self) -> None:
        """For what those hooks derive from the epoch, such as a data set's order or a weight."""
        call, states = module_of(self._trainer, "trainer.call"), self._at_epoch_start
        if states is None:  # A checkpoint has started the job inside this epoch, without them.
            return
        kept = {k: v for k, v in states.items() if k != "cuda" or self._device.type == "cuda"}
        generators.restore(kept, self._device)
        call._call_callback_hooks(self._trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(self._trainer, "on_train_epoch_start")

    def _seek(self, found: dict[str, Any], in_epoch: bool) -> bool:
        """Returns False if the epoch starts again."""
        trainer = self._trainer
        difference = self._data.difference(found["data"])
        if difference is None and found["ranks"] == trainer.world_size:
            self._data.seek(found["data"])
        elif in_epoch and found["ranks"] == trainer.world_size:
            raise Error(
                f"the training loader's {difference}, so epoch {trainer.current_epoch} would skip "
                "or repeat data; undo the change, or pass fresh=True to start over"
            )
        elif in_epoch:
            _log.warning(
                f"the job had {found['ranks']} rank(s) and now has {trainer.world_size}, so their "
                f"batches differ: epoch {trainer.current_epoch} starts again"
            )
            self._loop.epoch_loop.reset()
            self._metrics.drop_sums()
            iter(self._loop._data_fetcher)
            return False
        return True

    def _finish_epoch(self, after: str) -> None:
        loop = self._loop

        def go_on(_start_epoch: object, fetcher: Any) -> None:
            if after == _BATCH:
                loop.epoch_loop.on_advance_end(fetcher)

        overrides = (
            Override(loop.epoch_loop, "reset", lambda _reset: None),
            Override(loop.epoch_loop, "on_run_start", go_on),
        )
        try:
            loop.advance()
        finally:
            for override in overrides:
                override.remove()
        loop.on_advance_end()
        loop.on_iteration_done()

    def marked(self, checkpoint: dict[str, Any], path: Any) -> Any:
        """The checkpoint, with the job's lineage if the job has started."""
        if self.run is None:
            return checkpoint
        self._has_saved = True
        lineage = self.run.lineage if self._final_lineage is None else self._final_lineage
        return self.checkpoints.marked(checkpoint, path, self.run.step, lineage)

    def close(self, failed: bool = False) -> None:
        """Ends the run and keeps the job. Nothing done to the model afterwards reaches it."""
        for override in self._overrides:
            override.remove()
        for hook in self._step_hooks:
            hook.remove()
        if self.run is None or self._final_lineage is not None:
            return
        self._final_lineage = self.run.lineage
        self.is_over = not failed
        try:
            if not failed:
                self.run.close(_save=True)
        finally:
            self.run.abort()
            # Only now, since the run has had to move this state's tensors out of the pool.
            self._state.latest = self._state.found = None
