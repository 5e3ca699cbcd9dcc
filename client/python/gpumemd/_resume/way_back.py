"""Keeps the code between `resume` and the loop from counting twice.

A successor in the middle of an epoch runs that code again, such as the top of the epoch's body,
although the job's state has its effects already.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpumemd import _log
from gpumemd._resume import schedules
from gpumemd._resume.attributes import Attributes
from gpumemd._resume.settings import EditError
from gpumemd._resume.unlisted_schedulers import UnlistedSchedulers

_REMEDY = (
    "Move such a change to the end of the epoch's body. To go on as it is, pass "
    'changed="keep" for the stored value, or changed="apply" for the new one'
)


class WayBack:
    """`changed` is the option of `resume`.

    Attributes:
        rates_at_loop: Each group's rate at the commit before the present loop began, and as it
            began. None if they are the same.
    """

    def __init__(
        self,
        all_optimizers: Mapping[str, Any],
        attributes: Attributes,
        schedulers: UnlistedSchedulers,
        changed: str | None,
    ) -> None:
        self.rates_at_loop: list[tuple[float, float]] | None = None
        self._optimizers, self._changed = all_optimizers.values(), changed
        self._attributes, self._schedulers = attributes, schedulers
        self._committed: list[Any] = []

    def _groups(self) -> list[dict[str, Any]]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return [group for group in groups if group.get("lr") is not None]

    def note_commit(self) -> None:
        """It does not wait for a rate that is on a GPU."""
        rates = (group["lr"] for group in self._groups())
        self._committed = [x.clone() if isinstance(x, torch.Tensor) else x for x in rates]

    def _rates(self) -> list[tuple[float, float]]:
        pairs = zip(self._committed, self._groups(), strict=False)
        return [(float(was), float(group["lr"])) for was, group in pairs]

    def note_loop(self) -> None:
        """Call it as a loop over batches begins, other than in `rejoin`."""
        self._attributes.note_loop()
        rates = self._rates()
        self.rates_at_loop = rates if any(was != now for was, now in rates) else None

    def restore(self, rates_at_loop: Sequence[tuple[float, float]] | None) -> None:
        self.rates_at_loop = list(rates_at_loop) if rates_at_loop else None

    def undo(self) -> None:
        """For a trainer, which has only called hooks again."""
        self._schedulers.rewind()
        self._attributes.rewind()

    def rejoin(self, epoch: int) -> None:
        """For a script, which may also have been edited to change a value on purpose."""
        where = f"between gpumemd.resume and run.batches, in the middle of epoch {epoch}"
        for name, was, now in self._attributes.possible_edits() if not self._changed else ():
            raise EditError(
                f"the model's attribute {name!r} went from {was!r} to {now!r} {where}. The job "
                f"had changed it too, so that may have counted twice. {_REMEDY}"
            )
        self._attributes.rewind(keeps_edits=self._changed == "apply")
        self._schedulers.rewind()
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
