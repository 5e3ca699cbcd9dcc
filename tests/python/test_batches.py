"""run.batches gives what a loader without a state_dict would have, wherever it is stopped."""

import io
import itertools
import random

import numpy
import pytest

pytest.importorskip("tqdm")

import torch
from loader_cases import (
    WORKER_WARNINGS,
    Augmented,
    EpochStream,
    Prefetcher,
    ReshufflingStream,
    SelfCountingStream,
    Stream,
    WithEpoch,
    assert_exact,
    by_epochs,
    reads,
    restarts,
    share_of,
    start,
)
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset
from tqdm import tqdm

import gpumemd

pytestmark = WORKER_WARNINGS


class OwnShuffle:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 10

    def __iter__(self):
        indices = list(range(10))
        self.generator.shuffle(indices)
        return iter(indices)


class ProgressBar:
    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        yield from self.iterable


class ArrayStream(IterableDataset):
    """Each epoch shuffles the last one's order, with a generator that the first has made."""

    def __init__(self):
        self.order, self.generator = numpy.arange(6), None

    def __iter__(self):
        self.generator = self.generator or numpy.random.default_rng(3)
        self.generator.shuffle(self.order)
        return iter(share_of(self.order.tolist()))


class LazyStream(SelfCountingStream):
    def __init__(self):
        self.passes, self.is_open = 0, False

    def __iter__(self):
        if not self.is_open:
            self.is_open, self.read = True, super().__iter__
        return self.read()


class PlacelessStream(EpochStream):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class Zipped:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        return zip(*self.loaders, strict=False)


def persistent(dataset):
    return DataLoader(dataset, 2, num_workers=2, persistent_workers=True)


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "in order": lambda: DataLoader(Augmented(), 3),
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "unbatched": lambda: DataLoader(Augmented(), None, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 2, shuffle=True, generator=seeded()),
    "python generator": lambda: DataLoader(Augmented(), 2, sampler=OwnShuffle(random.Random(1))),
    "numpy generator": lambda: DataLoader(
        Augmented(), 2, sampler=OwnShuffle(numpy.random.default_rng(1))
    ),
    "wrapped": lambda: ProgressBar(LOADERS["own generator"]()),
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(
        Augmented(), 2, shuffle=True, num_workers=3, persistent_workers=True
    ),
    "distributed": lambda: DataLoader(
        Augmented(), 2, sampler=DistributedSampler(Augmented(), 2, 1)
    ),
    "list": lambda: list(torch.arange(8.0).view(4, 2)),
    "tqdm": lambda: tqdm(LOADERS["shuffled"](), file=io.StringIO()),
    "prefetcher": lambda: Prefetcher(LOADERS["shuffled"]()),
    "set_epoch": lambda: DataLoader(WithEpoch(), 3, shuffle=True),
    "set_epoch, workers": lambda: DataLoader(WithEpoch(), 4, num_workers=2),
    "set_epoch, persistent": lambda: persistent(WithEpoch(6)),
    "set_epoch in a subset": lambda: DataLoader(Subset(WithEpoch(), range(1, 7)), 2),
    "stream": lambda: DataLoader(Stream(), 2),
    "stream, workers": lambda: DataLoader(Stream(), 2, num_workers=2, drop_last=True),
    "stream, persistent": lambda: persistent(Stream()),
    "stream with set_epoch": lambda: DataLoader(EpochStream(), 2),
    "stream with set_epoch, persistent": lambda: persistent(EpochStream()),
    "stream that counts epochs": lambda: DataLoader(SelfCountingStream(), 2),
    "stream that counts epochs, persistent": lambda: persistent(SelfCountingStream()),
    "stream that reshuffles": lambda: DataLoader(ReshufflingStream(), 2),
    "stream that reshuffles, persistent": lambda: persistent(ReshufflingStream()),
    "stream that reshuffles an array": lambda: DataLoader(ArrayStream(), 2),
    "stream that reshuffles an array, persistent": lambda: persistent(ArrayStream()),
    "stream that opens itself once": lambda: DataLoader(LazyStream(), 3),
    "state without a place": lambda: DataLoader(PlacelessStream(), 2),
    "state without a place, persistent": lambda: persistent(PlacelessStream()),
    "loaders in a tuple": lambda: Zipped(persistent(Augmented(6)), LOADERS["own generator"]()),
    "prefetcher, persistent": lambda: Prefetcher(persistent(ReshufflingStream())),
    "prefetcher, persistent, map": lambda: Prefetcher(persistent(Augmented(6))),
}


@restarts
@pytest.mark.parametrize("kind", LOADERS)
def test_resumes_at_the_first_batch_not_consumed(daemon, caplog, kind, loop, commits):
    assert_exact(LOADERS[kind], loop, commits)
    assert "another order" not in caplog.text


def test_every_dataset_of_a_concatenation_is_told_the_epoch(daemon):
    loader = DataLoader(ConcatDataset([WithEpoch(1), WithEpoch(1)]), None)
    with start() as run:
        assert [int(batch[1]) for _ in range(2) for batch in run.batches(loader)] == [0, 0, 1, 1]


def test_skipped_batches_are_not_loaded(daemon):
    with start() as run:
        for _ in run.batches(DataLoader(Augmented()), steps=8):
            run.commit()
    reads.take()
    with start() as run:
        next(run.batches(DataLoader(Augmented()), steps=9))
    assert reads.take() == [7, 8]


def test_each_epoch_may_have_a_new_prefetcher(daemon):
    def with_prefetchers(run, loader, epochs, steps):
        for epoch in range(run.epoch, epochs):
            yield from by_epochs(run, Prefetcher(loader.loader), epoch + 1, steps)

    assert_exact(LOADERS["prefetcher, persistent"], with_prefetchers, 4)


@pytest.mark.parametrize("kind", ["shuffled", "persistent", "prefetcher"])
def test_each_epoch_may_have_a_new_progress_bar(daemon, kind):
    def with_bars(run, loader, epochs, steps):
        for epoch in range(run.epoch, epochs):
            yield from by_epochs(run, tqdm(loader, file=io.StringIO()), epoch + 1, steps)

    assert_exact(LOADERS[kind], with_bars, 4)


def test_a_progress_bar_goes_on_from_where_it_was(daemon):
    for steps in (3, 4):
        with start() as run:
            bar = tqdm(DataLoader(Augmented()), file=io.StringIO())
            for _ in run.batches(bar, steps):
                run.commit()
    assert bar.initial == 3


def test_an_iterator_that_has_shuffled_already_is_refused(daemon):
    with start() as run, pytest.raises(ValueError, match="In place of enumerate"):
        run.batches(enumerate(LOADERS["workers"]()))


def test_batches_in_any_order_are_refused(daemon):
    loader = DataLoader(Augmented(), num_workers=2, in_order=False)
    with start() as run, pytest.raises(ValueError, match="set in_order=True"):
        run.batches(ProgressBar(loader))


def test_another_number_of_workers_is_refused_for_a_stream(daemon):
    with start() as run:
        for _ in run.batches(DataLoader(Stream(), num_workers=2), steps=2):
            run.commit()
    with start() as run, pytest.raises(gpumemd.Error, match="workers was 2 and is now 0"):
        run.batches(DataLoader(Stream()), steps=9)


def interrupted(program, commits):
    """What `program` commits when each process makes `commits` commits at most."""
    seen = []
    while True:
        with start() as run:
            for count, value in enumerate(program(run)):
                if count == commits:
                    break
                seen.append(value)
                run.commit()
            else:
                return seen


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_a_loop_over_epochs_goes_on_in_the_right_one(daemon, commits):
    def program(run):
        for epoch in range(run.epoch, 2):
            yield from ((epoch, item) for item in run.batches(list("abc")))

    assert interrupted(program, commits) == list(itertools.product(range(2), "abc"))


@pytest.mark.parametrize("commits", [1, 2, 4])
def test_phases_with_their_own_loaders_keep_their_places(daemon, commits):
    def program(run):
        yield from run.batches("abc", steps=4)
        yield from run.batches("VWXYZ", steps=8)

    assert "".join(interrupted(program, commits)) == "abcaVWXY"


def test_a_sampler_whose_order_cannot_be_repeated_is_refused(daemon, caplog):
    def train(order, steps, **options):
        with gpumemd.resume("job", torch.nn.Module(), **options) as run:
            for _ in run.batches(DataLoader(Augmented(), sampler=order), steps):
                run.commit()
            return run.step

    assert [train([0, 1, 2, 3], steps) for steps in (1, 2)] == [1, 2]
    with pytest.raises(gpumemd.Error, match=r'another order.*changed="apply"'):
        train([3, 2, 1, 0], 3)
    assert "another order" not in caplog.text
    assert train([3, 2, 1, 0], 3, changed="apply") == 3
    assert "another order" in caplog.text


def test_a_changed_loader_is_refused(daemon):
    with start() as run:
        for _ in run.batches(DataLoader(Augmented(), 2), steps=2):
            run.commit()
    with start() as run, pytest.raises(gpumemd.Error, match="length was 5 and is now 2"):
        run.batches(DataLoader(Augmented(), 5), steps=9)


def test_an_empty_loader_is_an_error_and_no_endless_loop(daemon):
    with start() as run, pytest.raises(ValueError, match="gave no batch"):
        next(run.batches([], steps=1))
