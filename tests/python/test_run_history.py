"""What gpumemd-run makes of its attempts' records."""

import time

import pytest

from gpumemd._launcher import skipped_code
from gpumemd._launcher.history import History
from gpumemd._launcher.status import Status


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Adds an attempt to `play.history`. Its times are seconds since the launch."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    history = History()

    def attempt(ended, steps=None, opened=0, last_commit=0):
        (folder := tmp_path / str(len(history.attempts))).mkdir()
        history.begin(folder)
        if steps is not None:
            times = {"opened": opened, "first_commit": opened + 1, "last_commit": last_commit}
            Status(first_step=steps[0], step=steps[1], name=b"job", **times).publish(str(folder))
        now[0] = history.attempts[-1].ended = ended
        history.attempts[-1].cause, history.attempts[-1].is_over = "it died", True
        history.refresh()

    attempt.history = history
    return attempt


def test_steps_that_are_done_again_are_not_training(play):
    play(50, (0, 40), opened=10, last_commit=50)
    play(100, (30, 75), opened=52, last_commit=97)
    assert play.history.restart_line() == (
        "restart 1: it died at step 40; went on from step 30, 10 steps lost; "
        "the next step was done after 3.0 s; warm"
    )
    assert play.history.restart_line() is None
    assert play.history.summary() == "75% of 100.0 s went to training, with 1 restart"


def test_deaths_count_at_the_step_where_the_job_stood(play):
    deaths = []
    for steps in None, (0, 40), None, (30, 35), (30, 40), (40, 41):
        play(1, steps)
        deaths.append(play.history.count_death())
    assert deaths == [1, 1, 2, 1, 3, 1]


def test_a_side_job_that_has_finished_is_not_taken_for_the_main_one(tmp_path):
    history = History()
    history.begin(tmp_path)
    Status(name=b"main", opened=1, last_commit=2).publish(str(tmp_path))
    Status(name=b"probe", opened=3, last_commit=4, closed=5).publish(str(tmp_path))
    history.refresh()
    assert history.attempts[-1].last_open.name == b"main"


@pytest.mark.parametrize("handler", ["none", "raises it again", "raises another"])
@pytest.mark.parametrize("where", ["step", "after the commit", "after the epoch"])
def test_only_an_exception_after_the_commit_counts_as_skipped(where, handler):
    at_commit = {}

    def reach(place):
        if place == where and at_commit:
            raise KeyError(place)

    def epoch():
        for _ in range(2):
            reach("step")
            at_commit.update(skipped_code.current_lines())
            reach("after the commit")

    def train():
        try:
            epoch()
            reach("after the epoch")
        except KeyError as error:
            if handler == "raises it again":
                raise error
            if handler == "raises another":
                raise ValueError from error
            raise

    with pytest.raises((KeyError, ValueError)) as caught:
        train()
    place = skipped_code.describe(caught.value, at_commit)
    assert place is None if where == "step" else place.startswith(f"KeyError at {__file__}:")


def test_the_body_of_a_loop_whose_generator_commits_is_not_skipped():
    at_commit = {}

    def batches():
        yield 1
        at_commit.update(skipped_code.current_lines())
        yield 0

    def train():
        for batch in batches():
            print(1 / batch)

    with pytest.raises(ZeroDivisionError) as caught:
        train()
    assert skipped_code.describe(caught.value, at_commit) is None
