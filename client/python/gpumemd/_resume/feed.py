"""Hands a run's loop its batches, and checks that its commits keep pace with them."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpumemd._resume import cuda_graphs, generators, look_ahead
from gpumemd._resume.batches import Batches
from gpumemd._resume.job import Job
from gpumemd._resume.loader import Source
from gpumemd._resume.look_ahead import LookAhead
from gpumemd.errors import Error


class Feed:
    """The run keeps `step` up to date."""

    def __init__(self, job: Job, step: int) -> None:
        self.step = step
        self.batches = Batches(
            set(map(id, job.extras.objects.values())), job.policy.changed is None
        )
        self._job = job
        self._is_open = True
        # The step at which the loop got the batch that it has in hand.
        self._batch_step: int | None = None
        self._source: Source | None = None
        self._look_ahead: LookAhead | None = None
        # Whether a second loader's epoch has ended without training. Only a commit would keep that.
        self._has_idle_epoch = False
        # The generators as a successor got them, until its loop goes on or it commits.
        self._restored_generators: dict[str, Any] | None = None

    @property
    def batch_index(self) -> int:
        return self.batches.consumed - self.in_body

    @property
    def in_body(self) -> bool:
        """Whether the loop has a batch in hand."""
        return self._batch_step is not None

    def note_restored(self) -> None:
        """A successor calls it when the script's objects have just got their state."""
        self._restored_generators = generators.capture(self._job.device)
        self._job.late.note_commit(self._restored_generators, in_body=False)
        # At an epoch's end a scheduler steps first, and would warn that the optimizer has not.
        for optimizer in self._job.optimizers.values():
            optimizer._opt_called = True

    def hold(self) -> None:
        """Call it last in `resume`, when no tensor will move any more."""
        if self._is_amid_epoch:
            self._job.way_back.hold(self._job.scan(), self._job.device)

    @property
    def _is_amid_epoch(self) -> bool:
        return self.batches.is_unclaimed and self.batches.consumed > 0

    def check_commit(self) -> None:
        if self._has_idle_epoch:
            raise Error(
                "run.batches has gone through a second loader without training on it, which would "
                "count as one of the job's epochs; iterate over a validation loader directly"
            )
        if self._look_ahead is not None:
            self._look_ahead.check_commit()
            self.batches.plain_taker = self._look_ahead.plain_taker
        if self._batch_step not in (None, self.step):
            raise Error(
                "this batch has been committed, and a successor would start at the next; commit "
                f"once a batch, and if batches are read ahead, {look_ahead.REMEDY}"
            )
        self._restored_generators = None

    def open(self, loader: Iterable[Any], steps: int | None) -> Iterator[Any]:
        done = steps is not None and self.step >= steps
        if done and not self.batches.awaits(steps):
            return iter(())
        if self.batches.abandoned and self._job.has_unused_gradients:
            raise Error(
                "the last loop was left in the middle of a step; call run.abort() and "
                "gpumemd.resume to go back to the last commit"
            )
        if self._is_amid_epoch:
            self._rejoin_loop(not done and self.batches.has_reached_steps(self.step))
        else:
            self._job.way_back.note_loop()
        self._job.late.guess = False
        source = self.batches.select(loader, steps)
        is_another = self._source is not None and source is not self._source
        self._source = source
        self._look_ahead = LookAhead(self._is_batch_used, self.batches.plain_taker)
        return self._iterate(source, steps, self._look_ahead, is_another)

    def _rejoin_loop(self, is_next_loop: bool) -> None:
        """A successor gets back into the loop through code that the job had run already.

        That is whatever lies between `resume` and the loop, such as the top of an epoch's body.
        `is_next_loop` says that the job's last loop was complete, so that this code may be new.
        """
        if self._restored_generators is not None:
            job, epoch = self._job, self.batches.epoch
            job.late.check_way_back(epoch)
            if is_next_loop:
                job.way_back.note_loop()
            else:
                has_warmed_up = job.late.stepped and cuda_graphs.exist(job.device)
                job.way_back.rejoin(epoch, job.scan, has_warmed_up)
            generators.restore(self._restored_generators, job.device)
            self._restored_generators = None

    def _is_batch_used(self) -> bool:
        return self._job.late.stepped or self._job.has_unused_gradients

    def _iterate(
        self, source: Source, steps: int | None, watch: LookAhead, is_another: bool
    ) -> Iterator[Any]:
        first_step = self.step
        while self._is_open and (steps is None or self.step < steps):
            stamped = self.batches.next(source)
            if stamped is None:
                if is_another and self.step == first_step and self._job.optimizers:
                    self._has_idle_epoch |= not self._is_batch_used()
                if steps is None:
                    break
                continue
            watch.note_batch(stamped.batch)
            self._batch_step = before = self.step
            self.batches.abandoned = True
            try:
                yield stamped.batch
            finally:
                self._batch_step = None
            self.batches.abandoned = False
            if self.step != before and self._is_open:
                self._job.late.check_end_of_body()
        watch.has_ended = True

    def close(self) -> None:
        self._is_open = False
        self._source = self._look_ahead = None
        self.batches.stop_workers()
