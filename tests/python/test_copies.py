"""Which copy a successor takes, when some are damaged, diverged or of an abandoned history."""

import logging
import math
import re
import signal

import pytest
import torch
from snapshot_jobs import (
    DAMAGE,
    DIGESTS,
    SIZE,
    Counter,
    CounterRank,
    Counters,
    assert_whole_step,
    control,
    damage_host_copy,
    pool_names,
    pools,
    replace_in_host_copies,
    safe_step,
    signal_daemon,
)
from stored_ledger import drop_journal, opened_file, put_record

import gpumemd

pytestmark = pytest.mark.usefixtures("daemon")


def leave_job(device, copied, step, ranks=1, **options):
    """Kills a job at rest at `step`."""
    with Counters(device, ranks) as crew:
        crew.begin(copied, step, **options)


def succeed(device, ranks=1, **options):
    """A successor's start, and its log. The successor is killed in its turn."""
    with Counters(device, ranks) as crew:
        start = crew.each(CounterRank.resume_whole, **options)[0]
        return start, crew.each(CounterRank.logged)[0]


def damage_live_copy(device, pool="counter"):
    with gpumemd.open_pool(pool, device, durable=True, wait=60) as opened:
        weight = opened.tensor("weights/weight").view(-1).view(torch.float32)
        weight[SIZE // 2] = DAMAGE
        assert weight[SIZE // 2].item() == DAMAGE  # It waits for the GPU.


def test_a_job_at_rest_comes_back_from_the_live_copy(device):
    leave_job(device, [2], 5)
    start, log = succeed(device)
    assert start == (5, "live", 0)
    assert re.search(r"step 5\b.*live", log)


def write(rank, how):
    weight = rank.job.model.weight
    with torch.no_grad():
        if how == "in place":
            weight.mul_(2)
        if how == "through data":
            weight.data[-1] = torch.nextafter(weight.data[-1], weight.data[-1] + 1)
        if how == "signs":
            weight.data[:2].neg_()
    rank.values()  # It waits for the GPU.


@pytest.mark.parametrize("how", ["in place", "through data", "signs"])
def test_a_write_after_the_commit_is_not_trained_on(device, how):
    with Counters(device) as crew:
        crew.begin([2], 5)
        crew.all(write, how)
    start, log = succeed(device)
    assert start == (2, "host", 3)
    assert re.search(r"step 2\b.*host", log) and "3 steps" in log and "weight" in log


def test_without_digests_that_write_is_trained_on(device):
    with Counters(device) as crew:
        crew.begin([2], 5)
        crew.all(write, "in place")
    with Counters(device, disabled=DIGESTS) as crew:
        assert crew.all(CounterRank.resume) == (5, "live", 0)
        assert crew.all(CounterRank.values) == {5, 10}


def commit_and_swap_weights(rank):
    """Until the next update has waited for the copy, the last weight is not the commit's."""
    job = rank.job
    job.update()
    rank.run.commit()
    job.model.weight.data[-1:].add_(1000)
    job.optimizer.step()  # It has no gradients.
    job.model.weight.data[-1:].sub_(1000)


def test_weights_that_are_swapped_out_during_a_copy_never_reach_a_successor(device):
    size = 8 * SIZE
    with Counters(device) as crew:
        crew.begin([], 0, size=size, copy_every=1)
        for _ in range(6):
            crew.all(commit_and_swap_weights)
        crew.all(CounterRank.protect)  # It keeps a copy of this step that has been accepted.
        crew.all(CounterRank.update)
    assert succeed(device, size=size)[0] == (6, "host", 0)


def test_each_damaged_copy_gives_way_to_the_next(device, tmp_path):
    def start_after(*damaged):
        with Counters(device) as crew:
            crew.begin([], 1, fresh=True)
            crew.all(CounterRank.snapshot, path)
            for step in 2, 4:
                crew.all(CounterRank.train, step)
                crew.all(CounterRank.protect)
            crew.all(CounterRank.train, 5)
            crew.all(CounterRank.settle)
        for step in damaged:
            damage_live_copy(device) if step == 5 else damage_host_copy(step)
        return succeed(device, fallback=path)

    path = tmp_path / "job.safetensors"
    assert start_after(2, 4)[0] == (5, "live", 0)
    assert start_after(5)[0] == (4, "host", 1)
    assert start_after(5, 4)[0] == (2, "host", 3)
    start, log = start_after(5, 4, 2)
    assert start == (1, "snapshot", 4)
    assert str(path) in log and "4 steps" in log


@pytest.mark.parametrize(("live_is_damaged", "step"), [(False, 4), (True, 2)])
def test_an_outsider_passes_over_a_damaged_host_copy(device, live_is_damaged, step):
    leave_job(device, [2, 4], 4)
    damage_host_copy(4)
    if live_is_damaged:
        damage_live_copy(device)
    reader = Counter()
    assert gpumemd.copy_weights("counter", reader.model, timeout=20) == step
    assert reader.values() == {step}


def test_a_job_with_no_sound_copy_is_refused_and_left_as_it_is(device):
    leave_job(device, [2, 4], 5)
    damage_live_copy(device)
    damage_host_copy(2)
    damage_host_copy(4)
    before = pool_names()
    with pytest.raises(gpumemd.Error, match="fresh") as raised:
        Counter(device).resume()
    assert (raised.value.code, pool_names()) == ("DATA_LOSS", before)
    assert replace_in_host_copies("counter", 2, old=DAMAGE, new=2) == 1
    assert succeed(device)[0][:2] == (2, "host")


def test_a_live_pool_that_has_lost_its_contents_is_not_used(device):
    leave_job(device, [2], 5)
    with gpumemd.open_pool("counter", device, durable=True, wait=60) as pool:
        pool.sleep(discard=True)
    assert succeed(device)[0] == (2, "host", 3)


def test_a_job_whose_live_pool_is_gone_comes_back_from_the_host(device):
    leave_job(device, [2], 5)
    with gpumemd.open_pool("counter", device, durable=True, wait=60) as pool:
        pool.delete()
    assert pool_names() == ["counter.copies"]
    assert succeed(device)[0] == (2, "host", 3)
    assert succeed(device)[0] == (2, "live", 0)


def field(number, contents):
    """A short field of a protobuf message."""
    assert len(contents) < 128
    return bytes([number << 3 | 2, len(contents)]) + contents


def mark_suspect(directory, pool, cause):
    """Writes into the ledger what a GPU's fault would, which no test can cause in a real one."""
    name = field(1, pools()[pool]["name"].encode())
    signal_daemon(signal.SIGTERM, wait=True)
    drop_journal(directory)
    with opened_file(directory) as ledger:
        query = "SELECT id, body FROM records WHERE instr(body, ?)"
        ((key, body),) = ledger.execute(query, [name])
        # Record.pool.resource.suspect. Protobuf merges messages that follow each other.
        body += field(3, field(2, field(14, cause.encode())))
        put_record(ledger, key, body)
    control("up")
    assert pools()[pool]["suspect"] == cause


def test_a_suspect_pool_is_not_used_although_it_matches(daemon, device):
    leave_job(device, [2], 5)
    mark_suspect(daemon, "counter", "Xid 48")
    assert gpumemd.copy_weights("counter", Counter().model) == 2
    with Counters(device) as crew:
        assert crew.all(CounterRank.resume_whole) == (2, "host", 3)
        assert "Xid 48" in crew.all(CounterRank.logged)
        crew.all(CounterRank.train, 4)
        crew.all(CounterRank.settle)
    assert not pools()["counter"]["suspect"]
    assert succeed(device)[0] == (4, "live", 0)


def diverge_on_the_last_rank(rank, value):
    """Returns `diverged_at`, seven steps later."""
    rank.train(rank.run.step + 1, by=value if rank.is_last else 1.0)
    rank.train(rank.run.step + 7)
    return rank.settle()


@pytest.mark.parametrize(
    ("ranks", "flavor", "value"),
    [(1, "stock", math.nan), (1, "fused", math.inf), (2, "stock", math.nan)],
)
def test_a_diverged_state_replaces_no_finite_one(device, tmp_path, ranks, flavor, value):
    path = tmp_path / "job.safetensors"
    options = {"flavor": flavor, "copy_every": 2, "snapshot": path, "snapshot_every": 2}
    with Counters(device, ranks) as crew:
        crew.begin([], 5, **options)
        assert crew.all(diverge_on_the_last_rank, value) == 5
        errors = crew.each(CounterRank.logged, logging.ERROR)
        assert "weight" in errors[-1] and all(re.search(r"step 5\b", each) for each in errors)
        assert assert_whole_step(path) == 4
    with Counters(device, ranks) as crew:
        assert crew.all(CounterRank.resume_whole, **options) == (4, "host", 9)
        assert crew.all(CounterRank.settle) == 5
        assert re.search(r"step 5\b", crew.each(CounterRank.logged, logging.WARNING)[0])
        crew.all(CounterRank.train, 7)
        crew.all(CounterRank.settle)
    assert succeed(device, ranks, **options)[0] == (7, "live", 0)


def test_ranks_keep_the_slot_of_a_common_step_while_one_has_no_newer(device):
    """Rank 1's copy of step 4 is spoilt. It dies in an update, with half a copy of step 6."""
    options = {"size": 8 * SIZE, "copy_every": 2}
    # On the host the copy may outrun the write that is to spoil it.
    for _ in range(5):
        with Counters(device, 2) as crew:
            crew.begin([], 3, fresh=True, **options)
            crew.each(CounterRank.train, 4, ranks=[0])
            crew.each(commit_and_swap_weights, ranks=[1])
            crew.all(CounterRank.train, 6)
            crew.all(CounterRank.update)
            if crew.all(CounterRank.copied_step) == 2:
                break
    else:
        pytest.fail("no copy was spoilt")
    replace_in_host_copies("counter.rank1", 6, old=6, new=DAMAGE)
    assert succeed(device, 2, **options)[0] == (2, "host", 4)


def go_back_and_train(ranks, back_to, **options):
    """Does one step whose weights differ from those of the history that the job has left."""
    with Counters(ranks=ranks) as crew:
        starts = crew.each(CounterRank.resume_whole, copy_every=1000, **options)
        assert [start[:2] for start in starts] == [(back_to, "host")] * ranks
        crew.all(CounterRank.train, back_to + 1, by=0.25)
        crew.all(CounterRank.settle)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_slot_of_an_abandoned_history_is_never_used(ranks):
    pool = "counter" if ranks == 1 else "counter.rank1"
    leave_job("cpu", [20, 30], 30, ranks)
    damage_live_copy("cpu", pool)
    damage_host_copy(30, pool)
    go_back_and_train(ranks, 20)
    # Whatever is left of step 30 matches its digests again.
    replace_in_host_copies(pool, 30, old=DAMAGE, new=30)
    with Counters(ranks=ranks) as crew:
        assert crew.all(CounterRank.resume) == (21, "live", 0)
        assert crew.all(CounterRank.values) == {21, 20.25}
        crew.all(CounterRank.update)
    with Counters(ranks=ranks) as crew:
        step = crew.all(CounterRank.resume).step
        assert (step, crew.all(CounterRank.values)) in [(20, {20}), (21, {21, 20.25})]


def test_a_file_of_an_abandoned_history_does_not_displace_the_pools(tmp_path):
    path, aside = tmp_path / "job.safetensors", tmp_path / "aside"
    own = {"snapshot": path, "snapshot_every": 1000}
    with Counters() as crew:
        crew.begin([20, 30], 30, **own)
        crew.all(CounterRank.snapshot, aside)
    damage_live_copy("cpu")
    damage_host_copy(30)
    go_back_and_train(1, 20, **own)
    aside.rename(path)
    with pytest.raises(gpumemd.Error, match=r"(?s)its snapshot.*step 30.*its pools.*step 21"):
        Counter().resume(**own)
    assert assert_whole_step(path) == 30
    path.unlink()
    with Counters() as crew:
        assert crew.all(CounterRank.resume, **own) == (21, "live", 0)
        assert crew.all(CounterRank.values) == {21, 20.25}


def test_without_host_copies_a_death_in_the_update_goes_back_to_the_file(device, tmp_path):
    options = {"host_copies": False, "snapshot": tmp_path / "job", "snapshot_every": 2}
    with Counters(device) as crew:
        crew.all(CounterRank.resume, **options)
        crew.all(CounterRank.train, 2)
        crew.all(CounterRank.snapshot, options["snapshot"])
        crew.all(CounterRank.train, 3)
        crew.all(CounterRank.settle)
    with gpumemd.open_pool("counter.copies", "host", read_only=True) as pool:
        assert max(tensor.nbytes for tensor in pool.tensors().values()) < 4 * SIZE
    with Counters(device) as crew:
        assert crew.all(CounterRank.resume_whole, **options) == (3, "live", 0)
        crew.all(CounterRank.update)
    assert succeed(device, **options)[0] == (2, "snapshot", 1)


def die_inside_an_update(job, run):
    assert run.diverged_at is None  # It waits for the queued commits.
    job.update()
    run.abort()


def test_a_newer_snapshot_wins_over_the_slots_of_an_earlier_process(device, tmp_path):
    file = {"snapshot": tmp_path / "job.safetensors", "snapshot_every": 10}
    with (job := Counter(device)).resume(**file) as run:
        job.train(run, 2)
        run.protect()
    with (job := Counter(device)).resume(host_copies=False, **file) as run:
        job.train(run, 12)
    assert safe_step("counter") == 10
    run = (job := Counter(device)).resume(host_copies=False, **file)
    assert (run.step, run.source) == (12, "live")
    die_inside_an_update(job, run)
    with (job := Counter(device)).resume(host_copies=False, **file) as run:
        assert (run.step, run.source, run.steps_lost, job.values()) == (10, "snapshot", 2, {10})


def test_a_snapshot_is_not_written_from_a_damaged_slot(device, tmp_path):
    leave_job(device, [3], 3)
    damage_host_copy(3)
    with Counter(device).resume() as run:
        assert run.source == "live"
        run.snapshot(tmp_path / "job.safetensors").wait()
    assert assert_whole_step(tmp_path / "job.safetensors") == 3


def test_a_job_that_was_discarded_does_not_come_back_from_its_file(device, tmp_path):
    file = {"snapshot": tmp_path / "job.safetensors", "snapshot_every": 10}
    with (job := Counter(device)).resume(**file) as run:
        job.train(run, 10)
    discarded = file["snapshot"].read_bytes()
    run = (job := Counter(device)).resume(fresh=True, copy_every=1, **file)
    job.train(run, 2)
    run.snapshot(tmp_path / "other").wait()
    die_inside_an_update(job, run)
    damage_host_copy(1)
    damage_host_copy(2)
    file["snapshot"].write_bytes(discarded)
    with pytest.raises(gpumemd.Error, match=r"step 10, .* given up by `fresh`"):
        Counter(device).resume(**file)


def test_a_pool_that_sleeps_is_neither_committed_nor_copied(device, tmp_path):
    with (job := Counter(device)).resume(copy_every=1000) as run:
        job.train(run, 3)
        run.pool.sleep()
        for call in run.protect, lambda: run.snapshot(tmp_path / "job.safetensors").wait():
            with pytest.raises(gpumemd.Error, match="asleep; wake it"):
                call()
        run.pool.wake()
        run.protect()
        assert run.copied_step == 3


@pytest.mark.parametrize("name", ["wide", "narrow", "free"])
def test_each_tensor_of_a_mixed_storage_is_watched_in_its_own_dtype(device, name):
    flat, model = torch.zeros(100, dtype=torch.uint8, device=device), torch.nn.Module()
    model.wide = torch.nn.Parameter(flat[:52].view(torch.float32))
    model.narrow = torch.nn.Parameter(flat[52:54].view(torch.bfloat16))
    model.free = torch.nn.Parameter(flat[54:60].view(torch.bfloat16))
    model.register_buffer("numbers", flat[60:].view(torch.int32))
    del flat
    with gpumemd.resume("mixed", model, allow_non_finite=["free"]) as run:
        model.numbers.fill_(-1)  # As a float it would be a NaN.
        run.commit()
        assert run.diverged_at is None
        getattr(model, name).data[-1] = math.nan
        run.commit()
        assert run.diverged_at == (None if name == "free" else 1)
