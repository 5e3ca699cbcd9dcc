"""What a fit has logged: the last values, the epoch's running sums, and torchmetrics' states.

Schedulers, early stopping and checkpoints decide by these, and no Lightning checkpoint has them.
They stay tensors, so that reading them does not wait for a GPU.
"""

from collections import defaultdict
from typing import Any

import torch
from torchmetrics import Metric

from gpumemd._lightning.package import module_of
from gpumemd._resume.joiner import Joiner, split
from gpumemd.errors import Error

_LAST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
# The key of a list's tensors, if they are stored as one.
_JOINED = "joined by gpumemd"


def _state_of(metric: Any) -> dict[str, Any]:
    return {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}


def _load(metric: Any, state: dict[str, Any]) -> None:
    for key, value in state.items():
        is_joined = isinstance(value, dict) and _JOINED in value
        own = split(value[_JOINED], value["shapes"]) if is_joined else value
        setattr(metric, key, list(own) if isinstance(own, list) else own)
    metric._computed = None


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        named = trainer.lightning_module.named_modules()
        self._metrics = {name: each for name, each in named if isinstance(each, Metric)}
        self._joiners: defaultdict[tuple[str, str], Joiner] = defaultdict(Joiner)

    def capture(self) -> dict[str, Any]:
        connector = self._trainer._logger_connector
        return {
            "last": {name: getattr(connector, name) for name in _LAST_VALUES},
            "sums": {
                key: self._capture_sum(result)
                for key, result in self._results.items()
                if result.meta.on_epoch and not result.has_reset
            },
            "torchmetrics": {name: self._capture_metric(name) for name in self._metrics},
        }

    def _capture_metric(self, name: str) -> dict[str, Any]:
        state = _state_of(self._metrics[name])
        for key, value in state.items():
            if type(value) is list and (joined := self._joiners[name, key].join(value)):
                state[key] = {_JOINED: joined[0], "shapes": joined[1]}
        return state

    def _capture_sum(self, result: Any) -> dict[str, Any]:
        meta, sync = result.meta, result.meta.sync
        if sync.group is not None:
            raise Error(
                f"a successor cannot go on with the epoch's value of {meta.name!r}, which has a "
                "sync_dist_group; reduce it yourself before you log it, or pass on_epoch=False"
            )
        options = [getattr(meta, name) for name in _OPTIONS]
        how = options, meta.reduce_fx.__name__, sync.should, sync.rank_zero_only, result.is_tensor
        return {"how": how, "state": _state_of(result)}

    def restore(self, state: dict[str, Any]) -> None:
        for name, values in state["last"].items():
            setattr(self._trainer._logger_connector, name, dict(values))
        self._results.clear()
        for key, stored in state["sums"].items():
            self._results[key] = self._restore_sum(stored)
        for name, metric in self._metrics.items():
            _load(metric, state["torchmetrics"].get(name, {}))

    def drop_sums(self) -> None:
        """For an epoch that starts again."""
        self._trainer._logger_connector.reset_results()
        self._results.clear()

    def _restore_sum(self, stored: dict[str, Any]) -> Any:
        trainer = self._trainer
        classes = module_of(trainer, "trainer.connectors.logger_connector.result")
        options, reduction, syncs, rank_zero_only, is_tensor = stored["how"]
        named = dict(zip(_OPTIONS, options, strict=True))
        meta = classes._Metadata(**named, reduce_fx=getattr(torch, reduction))
        meta.sync = classes._Sync(trainer.strategy.reduce, syncs, rank_zero_only)
        result = classes._ResultMetric(meta, is_tensor)
        _load(result, stored["state"])
        if not is_tensor:
            result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
        return result
