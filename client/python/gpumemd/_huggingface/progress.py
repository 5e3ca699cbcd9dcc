"""A Trainer's counters, log and position in the data, as an object for `extra`."""

import copy
from typing import Any

from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from gpumemd._huggingface.data import Data
from gpumemd._resume import stored_state
from gpumemd.errors import Error

_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)
# trl's trainers gather these between two entries of the log.
_TRL_COUNTERS = ("_metrics", "_total_train_tokens")
# Every commit carries the log, so it has only the end of it.
_LOG_ENTRIES, _LOG_BYTES = 1000, 1 << 20
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


def _log_tail(history: list[Any]) -> stored_state.Pickled:
    tail = history[-_LOG_ENTRIES:]
    while (pickled := stored_state.Pickled(tail)).size > _LOG_BYTES:
        tail = tail[(len(tail) + 1) // 2 :]
    return pickled


class Progress:
    """The Trainer's own state, as a step ends and before it logs, evaluates or saves."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer = trainer
        args = trainer.args
        _, per_epoch, examples, _, batch, _, self._max_steps = trainer.set_initial_training_values(
            args, loader
        )
        # What a position depends on. Without a length, the last two follow from max_steps.
        self._order = {
            "samples in a step": batch,
            "data seed": args.seed if args.data_seed is None else args.data_seed,
            "samples in an epoch": examples if has_length(loader) else None,
            "steps in an epoch": per_epoch if has_length(loader) else None,
        }
        self._per_epoch = per_epoch
        # The epoch, the steps done in it, and the step's gradient norm and learning rate.
        self.position: tuple[int, int, float | None, float | None] | None = None
        if trainer.state.global_step:  # From a checkpoint.
            epoch, steps = divmod(trainer.state.global_step, per_epoch)
            self.position = epoch, steps, None, None
        self.data = Data(trainer)
        self.found: dict[str, Any] | None = None
        self.moved = False  # Whether the position is only the nearest to the job's.
        self._history = (0, stored_state.Pickled([]))
        self._counters = [*_COUNTERS, *(key for key in _TRL_COUNTERS if hasattr(trainer, key))]

    def _stateful(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        history = trainer.state.log_history
        if len(history) != self._history[0]:
            self._history = len(history), _log_tail(history)
        return {
            "position": self.position,
            "data": self.data.save(),
            "order": self._order,
            "ranks": trainer.args.world_size,
            "max_steps": self._max_steps,
            "state": {key: getattr(trainer.state, key) for key in _PROGRESS},
            "history": self._history[1],
            "counters": {key: getattr(trainer, key) for key in self._counters},
            "loss": trainer._tr_loss.item(),
            "control": vars(trainer.control),
            "callbacks": {type(c).__name__: c.state()["attributes"] for c in self._stateful()},
        }

    def _position_in(self, state: dict[str, Any]) -> Any:
        position = state["position"]
        changed = [what for what, now in self._order.items() if state["order"][what] != now]
        self.moved = position is not None and bool(changed)
        if not self.moved:
            return position
        if state["ranks"] == self._trainer.args.world_size:
            what = changed[0]
            raise Error(
                f"the job has {state['order'][what]} as its {what}, not {self._order[what]}, so "
                "data would be skipped or repeated; use the same, or pass fresh=True to start over"
            )
        return *divmod(state["state"]["global_step"], self._per_epoch), *position[2:]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self.found, self.position = state, self._position_in(state)
        self.data.load(None if self.moved else state.get("data"))
        vars(trainer.state).update(state["state"], log_history=list(state["history"]))
        vars(trainer).update(copy.deepcopy(state["counters"]))
        trainer._tr_loss.fill_(state["loss"])
        for callback in self._stateful():
            vars(callback).update(state["callbacks"].get(type(callback).__name__, {}))

    def rewind(self, has_died: bool) -> None:
        """Back to what was found, with what was due then.

        A callback's request to stop holds only if the last process died before it had stopped.
        Otherwise a script with a time limit would never get any further.
        """
        assert self.found is not None
        self.load_state_dict(self.found)
        step, control = self._trainer.state.global_step, self._trainer.control
        vars(control).update(self.found["control"])
        if not has_died or step >= min(self.found["max_steps"], self._max_steps):
            control.should_training_stop = step >= self._max_steps
