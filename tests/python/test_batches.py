"""run.batches gives what the stock loader would have, wherever it is stopped."""

import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import gpumemd
from gpumemd.optimizers import FusedAdam

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning"
)


class Augmented(Dataset):
    loads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        Augmented.loads += 1
        return torch.tensor([index, torch.rand(()), random.random(), numpy.random.rand()])


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in torch.randperm(10).tolist())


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
    "iterable": lambda: DataLoader(Stream(), 2),
    "list": lambda: list(torch.arange(8.0).view(4, 2)),
}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def start(number=0):
    model = torch.nn.Linear(1, 1)
    seed(number)
    return gpumemd.resume("job", model, FusedAdam(model.parameters()))


def consume(batch):
    """The batch, and draws that show whether the trainer's generators were disturbed."""
    return batch.tolist(), torch.rand(()).item(), random.random(), numpy.random.rand()


def stock(loader):
    for epoch in itertools.count():
        if hasattr(getattr(loader, "sampler", None), "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from loader


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("kind", LOADERS)
def test_resumes_at_the_first_batch_not_consumed(daemon, kind, stride):
    steps = 13
    seed(0)
    expected = [consume(batch) for batch in itertools.islice(stock(LOADERS[kind]()), steps)]
    seen = []
    for restart in range(steps):
        with start(restart) as run:
            for count, batch in enumerate(run.batches(LOADERS[kind](), steps)):
                taken = consume(batch)
                if count == stride:
                    break  # Taken, and not committed.
                seen.append(taken)
                run.commit()
    assert seen == expected


def test_skipped_batches_are_not_loaded(daemon):
    with start() as run:
        for _ in run.batches(DataLoader(Augmented(), shuffle=True), steps=8):
            run.commit()
    Augmented.loads = 0
    with start() as run:
        next(run.batches(DataLoader(Augmented(), shuffle=True), steps=9))
    assert Augmented.loads == 2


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


def test_a_sampler_whose_order_cannot_be_repeated_is_reported(daemon, caplog):
    for steps, order in enumerate([[0, 1, 2, 3], [0, 1, 2, 3], [3, 2, 1, 0]], start=1):
        assert "another order" not in caplog.text
        with start() as run:
            for _ in run.batches(DataLoader(Augmented(), sampler=order), steps):
                run.commit()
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
