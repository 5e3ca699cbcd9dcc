"""A scheduler that the script has left out of `extra` never starts its schedule again."""

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import gpumemd


def warm_up(optimizer, step=0):
    return LambdaLR(optimizer, lambda done: (done + 1) / 10, last_epoch=step - 1)


class Holder:
    def __init__(self, scheduler):
        self.parts = {"scheduler": scheduler}

    def state_dict(self):
        return self.parts["scheduler"].state_dict()

    def load_state_dict(self, state):
        self.parts["scheduler"].load_state_dict(state)


def rates(make, stop, extra=lambda _: {}, after_resume=False):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler, seen = None if after_resume else make(optimizer), []
    with gpumemd.resume("job", model, optimizer, extra(scheduler)) as run:
        scheduler = scheduler or make(optimizer, run.step)
        while run.step < stop:
            model(torch.ones(2)).sum().backward()
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            run.commit()
    return seen


def test_it_is_refused_before_the_job_has_a_step(daemon):
    with pytest.raises(gpumemd.Error, match=r"a LambdaLR that resume was not given.*extra="):
        rates(warm_up, 3)
    assert rates(warm_up, 2, lambda each: {"scheduler": each}) == pytest.approx([0.1, 0.2])


@pytest.mark.parametrize("options", [{"extra": lambda x: {"x": Holder(x)}}, {"after_resume": True}])
def test_one_whose_place_a_successor_finds_is_accepted(daemon, options):
    seen = rates(warm_up, 2, **options) + rates(warm_up, 4, **options)
    assert seen == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_one_that_needs_no_state_is_accepted(daemon):
    def halving(optimizer):
        return ExponentialLR(optimizer, 0.5)

    assert rates(halving, 2) + rates(halving, 4) == [1, 0.5, 0.25, 0.125]
