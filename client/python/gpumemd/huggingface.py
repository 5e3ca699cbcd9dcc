"""For transformers: shared models, and gpumemd.resume for its Trainer and for trl's."""

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped, unused-ignore]
from transformers import TrainerCallback

from gpumemd import _log
from gpumemd._huggingface import base_model, checkpoints, reference, settings, start
from gpumemd._huggingface.checkpoints import Checkpoint, Stamp
from gpumemd._huggingface.last_start import REQUESTS
from gpumemd._huggingface.pretrained import from_pretrained
from gpumemd._huggingface.progress import Progress
from gpumemd._resume import abi, dtensors, generators, optimizers
from gpumemd._resume.overrides import Override
from gpumemd._resume.run import Run
from gpumemd._resume.start import NoStateError, resume
from gpumemd._resume.stored_job import MismatchError
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import FusedAdam

__all__ = ["Attachment", "attach", "from_pretrained"]

# No callback can move the Trainer to a position in its data. Nor does one run between a step's
# last callback and its log, before a checkpoint is written, or before one is loaded. So these
# are wrapped.
_WRAPPED = (
    *("train", "create_scheduler", "get_resumed_dataloader"),
    *("_run_epoch", "_maybe_log_save_evaluate", "_save_checkpoint", "_finalize_training"),
)
# The Trainer and its checkpoints give these arguments of `resume`.
_NOT_OPTIONS = ("model", "optimizer", "first_step", "lineage")
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused")

# For each model, by job, the facts of its base. Training changes the weights that they came from.
_first_facts: weakref.WeakKeyDictionary[Any, dict[str, dict[str, str]]] = (
    weakref.WeakKeyDictionary()
)


def attach(
    trainer: Any, name: str, *, check_base_model: bool = True, **options: Any
) -> "Attachment":
    """Makes `trainer.train()` commit every step to the job `name`, and go on from the last.

    Call `finish()` on the result once the model is saved.

    Args:
        trainer: A transformers.Trainer. An earlier attachment of it ends, and its job stays.
        name: The job's name.
        check_base_model: False lets the job go on although the script has loaded another base
            model or reference model. The job's own weights then replace those.
        options: Those of `gpumemd.resume`.
    """
    args = trainer.args
    if missing := [method for method in _WRAPPED if not hasattr(trainer, method)]:
        raise Error(f"this Trainer has no {missing[0]}; use transformers 5.27, as tested")
    unsupported = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "version 1 of FSDP": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "model_init": trainer.model_init is not None,
        "auto_find_batch_size": args.auto_find_batch_size,
        "ignore_data_skip": args.ignore_data_skip,
    }
    for setting, used in unsupported.items():
        if used:
            raise InvalidArgumentError(f"a Trainer with {setting} cannot resume; leave that out")
    for option in options:
        if option in _NOT_OPTIONS or option not in inspect.signature(resume).parameters:
            raise InvalidArgumentError(
                f"attach has no option {option!r}; it takes those of gpumemd.resume, but for "
                + ", ".join(_NOT_OPTIONS)
            )
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, Attachment):
            callback._detach()
    return Attachment(trainer, name, check_base_model, options)


class Attachment(TrainerCallback):
    """Ties a Trainer to a job. `run` is its gpumemd.Run, once training has begun.

    The run is closed when train() returns, so that nothing done to the model then reaches the job.
    """

    _start: start.Start
    _facts: dict[str, str]
    _progress: Progress
    _reference: reference.Reference
    _built: settings.BuiltSettings

    def __init__(self, trainer: Any, name: str, check_base: bool, options: dict[str, Any]) -> None:
        self.run: Run | None = None
        self._trainer, self._name, self._options = trainer, name, options
        self._check_base = check_base
        self._loaded: Checkpoint | None = None  # What this train() has loaded.
        self._trained = False
        self._has_begun = False  # Whether an earlier train() may have changed the model.
        self._steps_in_epoch = 0
        # A successor's epochs are this many ahead of those that the Trainer counts.
        self._epochs_ahead = 0
        # It replaces the Trainer's loader, if the data set has got the job's reference log-probs.
        self._loader: Any = None
        # The generators' states, while a successor is getting to where the job was.
        self._generators: dict[str, Any] | None = None
        # Release 0.1.0 gave such a Trainer FusedAdam, and its jobs go on with that.
        self._may_be_fused = (
            trainer.optimizer is None
            and trainer.optimizer_cls_and_kwargs is None
            and trainer.args.optim in _ADAMW
        )
        self._overrides = [
            Override(trainer, method, getattr(self, "_" + method.lstrip("_")))
            for method in _WRAPPED
        ]
        # First, so that the other callbacks begin at the step that was found.
        trainer.callback_handler.callbacks.insert(0, self)

    def finish(self) -> None:
        """Deletes the job's pools, and leaves the Trainer an ordinary one. Collective."""
        if self.run is not None:
            self.run.finish()
            self.run = None
            _first_facts.get(self._trainer.model, {}).pop(self._name, None)
            if self._trainer.args.should_save:
                self._start.note.remove(self._trainer.args.output_dir)
        self._detach()

    def _detach(self) -> None:
        if self.run is not None:
            self.run.abort()
            self.run = None
        while self._overrides:
            self._overrides.pop().remove()
        if self in self._trainer.callback_handler.callbacks:
            self._trainer.remove_callback(self)

    def _train(
        self,
        stock: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if self._trained and self.run is not None:
            raise Error(
                f"job {self._name!r} has been trained to its end; save the model and call "
                "finish(), which deletes the job, before training again"
            )
        if self.run is not None:  # The last train() was interrupted.
            self.run.abort()
            self.run = None
        for model in self._trainer.model, reference.model_of(self._trainer):
            if model is not None:
                dtensors.reshard(model.modules())
        self._decide(resume_from_checkpoint)
        self._loaded, checkpoint = None, self._start.checkpoint
        # Unless the script asks to go back, the checkpoint is loaded only once resume has said that
        # the job needs it. Every start with a request loads it, so that all show resume the same
        # settings, by which it tells a restart under plain python.
        if checkpoint is None or not self._start.goes_back:
            with contextlib.suppress(NoStateError):
                return self._train_job(lambda: stock(None, *rest, **named))
            self._undo_set_up()
        if checkpoint is None:
            raise InvalidArgumentError(
                f"job {self._name!r} has no state, and {self._start.missing}; to start it anew, "
                "leave out resume_from_checkpoint"
            )
        self._check_base_of(checkpoint)
        self._loaded = checkpoint
        return self._train_job(lambda: stock(checkpoint.path, *rest, **named))

    def _decide(self, given: Any) -> None:
        """Collective. All ranks take rank 0's view of the files and of the base model."""
        trainer, args = self._trainer, self._trainer.args
        known = _first_facts.setdefault(trainer.model, {})
        decision: list[Any] = [None, known.get(self._name) or self._read_facts()]
        if args.process_index == 0:
            try:
                decision[0] = start.choose(args, self._name, given, self._options)
            except (Error, OSError) as error:
                decision[0] = str(error), getattr(error, "code", "FAILED_PRECONDITION")
        if args.world_size > 1:
            broadcast_object_list(decision)
        if not isinstance(decision[0], start.Start):
            raise Error(*decision[0])
        self._start, self._facts = decision
        known[self._name] = self._facts

    def _read_facts(self) -> dict[str, str]:
        model = self._trainer.model
        facts = base_model.facts(model, "base model")
        # A script may build its model from the job's last checkpoint.
        source = base_model.source_of(model)
        if source and (own := checkpoints.read(source)) and own.stamp and own.is_of(self._name):
            facts = {what: text for what, text in own.stamp.facts.items() if "base model" in what}
        if (reference_model := reference.model_of(self._trainer)) is not None:
            facts |= base_model.facts(reference_model, "reference model")
        return facts

    def _check_base_of(self, checkpoint: Checkpoint) -> None:
        if not (self._check_base and checkpoint.stamp and checkpoint.is_of(self._name)):
            return
        for what, was in checkpoint.stamp.facts.items():
            if (now := self._facts.get(what, was)) != was:
                raise Error(
                    f"cannot go on from {checkpoint.path!r}: {what} was {was} and is now {now}; "
                    "load the model that the job began with, or use another name and output_dir"
                )

    def _train_job(self, train: Callable[[], Any]) -> Any:
        """Trains, with FusedAdam if the job turns out to have that."""
        try:
            return train()
        except MismatchError as error:
            if not self._may_be_fused or (error.what, error.was) != ("optimizer 0", "a FusedAdam"):
                raise
        trainer, args = self._trainer, self._trainer.args
        _log.info(f"job {self._name!r} was stored with FusedAdam, and goes on with it")
        self._undo_set_up()
        self._may_be_fused = False
        betas = args.adam_beta1, args.adam_beta2
        adam = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
        trainer.optimizer_cls_and_kwargs = FusedAdam, adam | {"master_weights": True}
        trainer.optimizer = trainer.lr_scheduler = None
        return train()

    def _undo_set_up(self) -> None:
        """Lets train() start again after it has failed in on_train_begin."""
        if self._trainer.neftune_noise_alpha is not None:
            self._trainer.neftune_hook_handle.remove()

    def _create_scheduler(self, stock: Callable[..., Any], *rest: Any, **named: Any) -> Any:
        scheduler = stock(*rest, **named)
        if self._loaded is not None:
            changed = self._options.get("changed")
            self._built = settings.BuiltSettings(self._trainer, self._loaded, changed)
        return scheduler

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = self._trainer
        self._progress = Progress(trainer, given["train_dataloader"])
        self._reference = reference.Reference(trainer)
        self._generators, self._epochs_ahead = None, 0
        if self._loaded is not None:
            self._built.settle(self._name)
            self._reference.load(self._loaded.path)
            trainer._load_rng_state(self._loaded.path)  # For a successor to the very first step.
        try:
            self.run = run = self._resume(self._reference.extra)
        except MismatchError as error:
            if (
                error.what != "`extra`"
                or not self._reference.extra
                or "reference" in str(error.was)
            ):
                raise
            self.run = run = self._resume({})
            _log.warning(f"job {self._name!r} has no reference of its own, and takes the script's")
        except Error as error:
            # A conflict offers the checkpoint, but resume knows neither its path nor the Trainer.
            if self._start.checkpoint is not None and "`go_back=True`" in str(error):
                path = self._start.checkpoint.path
                error.args = (
                    f"{error}\nThe checkpoint is {path!r}. To take it, pass go_back=True to "
                    "attach, and that path to train() as resume_from_checkpoint",
                )
            raise
        if args.should_save:
            self._note_start(run)
        # Another train() goes on with this job.
        self._options, self._has_begun = self._without_requests(), True
        if run.resumed and self._progress.position is not None:
            self._generators = generators.capture(args.device)
        self._loader = trainer.get_train_dataloader() if self._reference.use_log_probs() else None
        if self._progress.moved:
            _log.warning(
                "the job had another number of ranks and other batches, so some data is skipped "
                "or repeated, as after a checkpoint; keep the samples in a step to avoid that"
            )

    def _without_requests(self) -> dict[str, Any]:
        return {key: value for key, value in self._options.items() if key not in REQUESTS}

    def _resume(self, reference_state: dict[str, Any]) -> Run:
        trainer, checkpoint = self._trainer, self._start.checkpoint
        options = self._without_requests() | self._start.requests
        extra = {"trainer": self._progress, "scheduler": trainer.lr_scheduler, **reference_state}
        if trainer.accelerator.scaler is not None:
            extra["scaler"] = trainer.accelerator.scaler
        extra |= options.pop("extra", None) or {}
        if checkpoint is not None:
            options["first_step"] = checkpoint.step
            options["lineage"] = checkpoint.stamp and checkpoint.stamp.lineage
        is_ddp = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        return resume(
            *(self._name, trainer.model_wrapped if is_ddp else trainer.model),
            *(trainer.optimizer, extra),
            _must_exist=self._loaded is None and bool(checkpoint or self._start.missing),
            _keep_first_state=self._has_begun,
            _checkpoint_is_named=self._start.note.named is not None,
            _free_settings=settings.free_settings(trainer.args),
            _facts=self._facts if self._check_base else {},
            **options,
        )

    def _note_start(self, run: Run) -> None:
        """Makes `output_dir` fit the state that the job has started from."""
        folder, chosen = self._trainer.args.output_dir, self._start
        if chosen.remark:
            _log.warning(f"job {self._name!r}: {chosen.remark}")
        is_applied = run._progress().request == abi.REQUEST_APPLIED
        went_back = is_applied and (run.resumed or self._loaded is not None)
        # The Trainer would count abandoned checkpoints in its rotation, and resume from them.
        source = base_model.source_of(self._trainer.model)
        paths = start.abandoned(chosen, folder, run.step, run.resumed, went_back, source)
        checkpoints.set_aside(folder, paths)
        if is_applied or (chosen.requests and chosen.note.requested_at is None):
            chosen.note.requested_at = run.step
        chosen.note.write(folder)

    def _run_epoch(self, stock: Callable[..., None], **given: Any) -> None:
        trainer, position = self._trainer, self._progress.position
        accumulation = trainer.args.gradient_accumulation_steps
        if self._loader is not None:
            given["train_dataloader"] = self._loader
        if self._generators is not None and position is not None:
            epoch, steps = position[:2]
            self._epochs_ahead = epoch - given["epoch"]
            if self._end_last_step(given):
                steps = given["num_update_steps_per_epoch"]
            given |= {
                # The Trainer skips batches only for a checkpoint, and finds no generators here.
                "resume_from_checkpoint": os.devnull,
                "epochs_trained": epoch,
                "steps_trained_in_current_epoch": steps * accumulation,
            }
            if steps:
                self._repeat_epoch_begin()
            else:
                self._restore_generators()
        elif trainer.state.global_step >= trainer.state.max_steps:  # From the last checkpoint.
            trainer.control.should_training_stop = True
            return
        given["epoch"] += self._epochs_ahead
        skips = given["epoch"] == given["epochs_trained"]
        self._steps_in_epoch = skips * given["steps_trained_in_current_epoch"] // accumulation
        if given["epoch"] < trainer.state.num_train_epochs:
            data = self._progress.data
            if data.follow(given["train_dataloader"], skips=self._steps_in_epoch > 0):
                self._restore_generators()
                stock(**given | {"train_dataloader": data})
                data.end_epoch()
            else:
                stock(**given)
        if given["epoch"] + 1 >= trainer.state.num_train_epochs:
            trainer.control.should_training_stop = True

    def _repeat_epoch_begin(self) -> None:
        """The next on_epoch_begin is of an epoch that has begun before, so it must not count."""
        assert self.run is not None
        job = self.run._job

        def call(stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            override.remove()
            job.attributes.hold()
            control = stock(*arguments, **named)
            job.attributes.rewind()
            return control

        override = Override(self._trainer.callback_handler, "on_epoch_begin", call)
        job.overrides.append(override)

    def _get_resumed_dataloader(self, stock: Callable[..., Any], loader: Any, *rest: Any) -> Any:
        return loader if loader is self._progress.data else stock(loader, *rest)

    def _end_last_step(self, given: dict[str, Any]) -> bool:
        """Repeats what followed the last commit. Returns whether that ends the epoch."""
        trainer = self._trainer
        assert self.run is not None
        self._progress.rewind(has_died=self.run.deaths > 0)
        assert self._progress.position is not None
        epoch, _, norm, rate = self._progress.position
        self._progress.data.prepare_evaluation(given["train_dataloader"])
        self._restore_generators()
        trainer._maybe_log_save_evaluate(
            *(trainer._tr_loss, norm, given["model"], given["trial"], epoch),
            *(given["ignore_keys_for_eval"], given["start_time"]),
            learning_rate=rate,
        )
        self._generators = generators.capture(trainer.args.device)
        return bool(trainer.control.should_epoch_stop or trainer.control.should_training_stop)

    def _restore_generators(self) -> None:
        """Undoes the draws of a successor that has skipped batches."""
        if self._generators is not None:
            generators.restore(self._generators, self._trainer.args.device)
            self._generators = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._restore_generators()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._restore_generators()

    def _maybe_log_save_evaluate(
        self,
        stock: Callable[..., None],
        loss: Any,
        norm: Any,
        model: Any,
        trial: Any,
        epoch: int,
        *rest: Any,
        **named: Any,
    ) -> None:
        """Follows each step, after all callbacks, and each epoch."""
        trainer, run = self._trainer, self.run
        assert run is not None
        if trainer.state.global_step > run.step:
            self._steps_in_epoch += 1
            plain = norm.item() if torch.is_tensor(norm) else norm
            self._progress.position = epoch, self._steps_in_epoch, plain, named.get("learning_rate")
            run.commit()
        # A schedule-free optimizer swaps other weights in for an evaluation.
        swaps = hasattr(optimizers.unwrapped(trainer.optimizer), "eval")
        if swaps and trainer.control.should_evaluate:
            self._protect(run)
        stock(loss, norm, model, trial, epoch, *rest, **named)

    def _save_checkpoint(self, stock: Callable[..., None], *rest: Any, **named: Any) -> None:
        """Adds the job's part first, since the Trainer ends by deleting older checkpoints."""
        args, state, run = self._trainer.args, self._trainer.state, self.run
        if run is not None and not self._trained:
            step, diverged = state.global_step, bool(run._progress(wait=True).divergence)
            stamp = Stamp(
                self._name, step, run.lineage, diverged, self._facts, settings.encode(run)
            )
            stamp.put_in(state)
            path = os.path.join(args.output_dir, f"checkpoint-{step}")
            if args.should_save:
                checkpoints.prepare(path, self._name)
            self._reference.save(path)
        stock(*rest, **named)

    def _finalize_training(self, stock: Callable[..., Any], *rest: Any, **named: Any) -> Any:
        """Closes the run, since no commit covers what is done to the model from here on."""
        args, run = self._trainer.args, self.run
        assert run is not None
        self._protect(run)
        try:
            run.close(_save=True)
        except Error as error:  # The script can still save the model.
            _log.warning(f"job {self._name!r} has not closed cleanly: {error}")
            run.abort()
        self._progress.data.release()
        self._trained = self._start.note.trained = True
        if args.should_save:
            self._start.note.write(args.output_dir)
        return stock(*rest, **named)

    def _protect(self, run: Run) -> None:
        try:
            run.protect()
        except Error as error:  # The model has diverged, say.
            _log.warning(f"step {run.step} of {self._name!r} has no second copy: {error}")
