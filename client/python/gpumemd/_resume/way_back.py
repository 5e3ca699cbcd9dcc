"""Keeps the code between `resume` and the loop from counting twice.

A successor in the middle of an epoch runs that code again, such as the top of the epoch's body,
although the job's state has its effects already.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from gpumemd import _log
from gpumemd._resume import held_extras, schedules, stored_state
from gpumemd._resume.attributes import Attributes
from gpumemd._resume.containers import Path
from gpumemd._resume.extras import Extras
from gpumemd._resume.held_extras import HeldExtras
from gpumemd._resume.held_tensors import HeldTensors
from gpumemd._resume.inventory import Inventory
from gpumemd._resume.settings import EditError
from gpumemd._resume.unlisted_schedulers import UnlistedSchedulers

_REMEDY = (
    "Move such a change to the end of the epoch's body. To go on as it is, pass "
    'changed="keep" for the stored value, or changed="apply" for the new one'
)


class WayBack:
    """`changed` is the option of `resume`. `scheduling` has the names of the objects of `extra`
    that hold schedulers, which late_changes.py looks after.

    Attributes:
        rates_at_loop: Each group's rate at the commit before the present loop began, and as it
            began. None if they are the same.
        untouched: For a commit's record, the numbers and texts in `extra` that the job had not
            changed when the present loop began. What a successor alone assigns to one stays.
    """

    def __init__(
        self,
        all_optimizers: Mapping[str, Any],
        attributes: Attributes,
        schedulers: UnlistedSchedulers,
        changed: str | None,
        *,
        extras: Extras,
        scheduling: Collection[str],
    ) -> None:
        self.rates_at_loop: list[tuple[float, float]] | None = None
        self._optimizers, self._changed = all_optimizers.values(), changed
        self._attributes, self._schedulers = attributes, schedulers
        self._committed: list[Any] = []
        self._extras, self._scheduling = extras, scheduling
        self._held: tuple[HeldExtras, HeldTensors] | None = None
        self._set_untouched({})

    def _set_untouched(self, values: dict[Path, Any]) -> None:
        self._untouched, self.untouched = values, stored_state.Pickled(values)

    def _plain_values(self) -> dict[Path, Any]:
        states = held_extras.read_states(self._extras, self._scheduling)
        return held_extras.plain_values(self._extras, states)

    def _note_touched(self) -> None:
        if self._untouched:
            self._set_untouched(dict(self._untouched.items() & self._plain_values().items()))

    def start_new_job(self) -> None:
        self._set_untouched(self._plain_values())

    def hold(self, inventory: Inventory, device: torch.device) -> None:
        """For a successor in the middle of an epoch, before its script goes on."""
        self._held = HeldExtras(self._extras, self._scheduling), HeldTensors(inventory, device)

    def release(self) -> None:
        self._held = None

    def _groups(self) -> list[dict[str, Any]]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return [group for group in groups if group.get("lr") is not None]

    def note_commit(self) -> None:
        """It does not wait for a rate that is on a GPU."""
        self.release()
        rates = (group["lr"] for group in self._groups())
        self._committed = [x.clone() if isinstance(x, torch.Tensor) else x for x in rates]

    def _rates(self) -> list[tuple[float, float]]:
        pairs = zip(self._committed, self._groups(), strict=False)
        return [(float(was), float(group["lr"])) for was, group in pairs]

    def note_loop(self) -> None:
        """Call it as a loop over batches begins, other than in `rejoin`."""
        self.release()
        self._attributes.note_loop()
        self._note_touched()
        rates = self._rates()
        self.rates_at_loop = rates if any(was != now for was, now in rates) else None

    def restore(self, record: Mapping[str, Any]) -> None:
        """Call it once `extra` has the job's state."""
        self.rates_at_loop = record.get("rates_at_loop")
        self._set_untouched(record.get("untouched", {}))
        self._note_touched()

    def undo(self) -> None:
        """For a trainer, which has only called hooks again."""
        self._schedulers.rewind()
        self._attributes.rewind()

    def rejoin(self, epoch: int, scan: Callable[[], Inventory], has_warmed_up: bool) -> None:
        """For a script, which may also have been edited to change a value on purpose.

        `has_warmed_up` says that it has stepped an optimizer in order to capture a CUDA graph.
        """
        where = f"between gpumemd.resume and run.batches, in the middle of epoch {epoch}"
        for name, was, now in self._attributes.possible_edits() if not self._changed else ():
            raise EditError(
                f"the model's attribute {name!r} went from {was!r} to {now!r} {where}. The job "
                f"had changed it too, so that may have counted twice. {_REMEDY}"
            )
        self._attributes.rewind(keeps_edits=self._changed == "apply")
        self._schedulers.rewind()
        self._rewind_state(where, scan, has_warmed_up)
        self._check_rates(where)

    def _rewind_state(self, where: str, scan: Callable[[], Inventory], has_warmed_up: bool) -> None:
        if self._held is None:
            return
        extras, tensors = self._held
        now, replacements = self._plain_values(), tensors.replacements()
        self._set_untouched({path: now[path] for path in self._untouched if path in now})
        extras.rewind(self._untouched)
        tensors.rewind(replacements)
        if written := tensors.written(scan()):
            what = f"{written[0]!r} was changed {where}"
            if self._changed != "apply" and not has_warmed_up:
                raise EditError(
                    f"{what}. If the job did the same as that epoch began, it would count twice. "
                    "Make that change only `if run.batch_index == 0`, and start the script again. "
                    'If it is meant for this start, pass changed="apply"'
                )
            _log.warning(f"{what}; the job goes on with the new values")
        self.release()

    def _check_rates(self, where: str) -> None:
        groups, first = self._groups(), self.rates_at_loop or ()
        for index, (was, now) in enumerate(self._rates()):
            if was == now:
                continue
            what = f"a learning rate went from {was:g} to {now:g} {where}"
            is_repeated = index < len(first) and _is_same_change(first[index], (was, now))
            if not is_repeated or self._changed == "apply":
                _log.warning(f"{what}; the job goes on with the new one")
            elif self._changed == "keep":
                schedules.assign(groups[index], "lr", was)
            else:
                raise EditError(
                    f"{what}. The job made the same change as that epoch began, so it would count "
                    f"twice. {_REMEDY}"
                )


def _is_same_change(a: tuple[float, float], b: tuple[float, float]) -> bool:
    """Whether they have one factor, or one difference."""
    has_one_factor = math.isclose(a[0] * b[1], a[1] * b[0], rel_tol=1e-6)
    return has_one_factor or math.isclose(a[0] - a[1], b[0] - b[1], rel_tol=1e-6)
