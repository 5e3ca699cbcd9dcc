"""The communicator on the host, with ranks in threads."""

import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import collective_cases
import pytest
import torch
from ranks import in_threads, reserved_port

import gpumemd


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("case", collective_cases.ALL, ids=lambda case: case.__name__)
def test_agrees_with_the_reference(case, size):
    in_threads(size, lambda comm: case(comm, "cpu"))


def test_a_sum_goes_in_rank_order_wherever_it_lies_in_the_buffer():
    values = [2.0**60, 1.0, -(2.0**60), 1.0]
    for total in in_threads(4, lambda c: c.all_reduce(torch.full((9,), values[c.rank]).double())):
        assert total.tolist() == [sum(values)] * 9


def test_a_mean_does_not_overflow_and_nan_wins_a_comparison():
    def body(comm):
        assert comm.all_reduce(torch.tensor(60000.0).half(), "mean") == 60000
        for op in ("min", "max"):
            assert comm.all_reduce(torch.tensor([1.0, torch.nan]).roll(comm.rank), op).isnan().all()

    in_threads(2, body)


def test_split_orders_by_key():
    def body(comm):
        with comm.split(0, key=-comm.rank) as part:
            return part.rank, part.all_gather_object(comm.rank)

    assert in_threads(3, body) == [(rank, [2, 1, 0]) for rank in (2, 1, 0)]


def test_ranks_of_one_machine_are_one_node():
    found = in_threads(3, lambda c: (c.intra_rank, c.intra_size, c.inter_rank, c.inter_size))
    assert found == [(rank, 3, 0, 1) for rank in range(3)]


def test_alone_it_needs_no_setup():
    with gpumemd.create_communicator() as comm:
        assert (comm.rank, comm.size, comm.backend()) == (0, 1, "Gloo")
    with pytest.raises(gpumemd.Error, match="has been closed"):
        comm.barrier()


def test_ranks_that_make_different_calls_get_an_error_that_names_both():
    def body(comm):
        with pytest.raises(gpumemd.Error) as caught:
            comm.all_reduce(torch.ones(4 + 1000 * comm.rank))
        return str(caught.value)

    said = in_threads(2, body)
    assert any("all-reduce of 4 float32" in each and "of 1004 float32" in each for each in said)


def test_a_stuck_peer_becomes_an_error_on_every_survivor():
    survivors_done = threading.Barrier(3)

    def body(comm):
        try:
            for _ in range(2 if comm.rank < 2 else 0):
                with pytest.raises(gpumemd.Error, match="died or stalled"):
                    comm.all_reduce(torch.ones(3))
        finally:
            survivors_done.wait(60)

    in_threads(3, body, timeout=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.all_reduce(torch.ones(2), "avg"), "use one of sum, mean"),
        (lambda c: c.all_reduce(torch.ones(2, dtype=torch.bool)), "cannot sum bool"),
        (lambda c: c.all_reduce(torch.ones(2, dtype=torch.complex64), "max"), "complex"),
        (lambda c: c.all_reduce(torch.ones(2).to_sparse()), "sparse"),
        (lambda c: c.all_reduce(torch.ones(2, device="meta")), "cannot communicate on"),
        (lambda c: c.broadcast(torch.ones(2), root=2), "no rank 2"),
        (lambda c: c.broadcast(torch.ones(2), root=2**32), "32 bits"),
        (lambda c: c.send(torch.ones(2), -1), "no rank -1"),
        (lambda c: c.send(torch.ones(2), c.rank), "wait for itself"),
        (lambda c: c.reduce_scatter(torch.ones(3)), "cannot be divided among 2"),
        (lambda c: c.all_gather(torch.ones(3), out=torch.ones(5)), "with 6 elements"),
    ],
)
def test_a_bad_argument_is_refused_and_leaves_the_group_whole(call, message):
    def body(comm):
        with pytest.raises(ValueError, match=message):
            call(comm)
        return comm.all_reduce(torch.ones(1)).item()

    assert in_threads(2, body) == [2, 2]


def meet(options_of_ranks):
    """Each rank's sum of ones, or its error's text."""

    def rank_main(options):
        try:
            with gpumemd.create_communicator(**options) as comm:
                return comm.all_reduce(torch.ones(1)).item()
        except gpumemd.Error as error:
            return str(error)

    with ThreadPoolExecutor(len(options_of_ranks)) as threads:
        return list(threads.map(rank_main, options_of_ranks))


@pytest.fixture
def own_port():
    with reserved_port() as port:
        yield port


@pytest.mark.parametrize("kind", ["directory", "address", "daemon"])
def test_one_rendezvous_serves_group_after_group(kind, request, tmp_path, own_port):
    if kind == "daemon":
        request.getfixturevalue("daemon")
    place = {"directory": tmp_path, "address": f"tcp://127.0.0.1:{own_port}"}.get(kind, kind)
    for size in (3, 2, 3):
        ranks = [{"rank": r, "size": size, "rendezvous": place, "timeout": 60} for r in range(size)]
        assert meet(ranks[::-1]) == [size] * size
    assert not list(tmp_path.iterdir())


def test_names_keep_groups_of_one_directory_apart(tmp_path):
    ranks = [
        {"rank": rank, "size": size, "rendezvous": tmp_path, "name": name, "timeout": 60}
        for name, size in (("../a b", 2), ("é", 3))
        for rank in range(size)
    ]
    assert meet(ranks) == [2, 2, 3, 3, 3]


def test_a_visitor_that_has_not_read_the_notice_gets_no_seat(tmp_path):
    ranks = [{"rank": rank, "size": 2, "rendezvous": tmp_path, "timeout": 60} for rank in (0, 1)]
    with ThreadPoolExecutor(1) as threads:
        host = threads.submit(meet, ranks[:1])
        while not (notices := [path for path in tmp_path.iterdir() if not path.suffix]):
            assert not host.done()
            time.sleep(0.01)
        port = int(notices[0].read_text().split()[0].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port), 60) as visitor:
            hello = b"".join(struct.pack("!I", 1) + word for word in (b"1", b"2", b"?"))
            visitor.sendall(struct.pack("!I", 3) + hello)
            heard = visitor.makefile("rb").read()
        assert notices[0].read_bytes().split()[2] not in heard
        assert meet(ranks[1:]) == host.result() == [2]


def test_abort_from_another_thread_ends_a_call_that_waits():
    released = threading.Event()

    def body(comm):
        if comm.rank == 1:
            assert released.wait(30)
            return
        threading.Timer(0.1, comm.abort).start()
        with pytest.raises(gpumemd.Error, match="has been closed"):
            comm.barrier()
        released.set()

    in_threads(2, body)


def test_a_failed_meeting_says_why(tmp_path):
    def ranks(timeout, *pairs):
        common = {"rendezvous": tmp_path, "timeout": timeout}
        return [{"rank": rank, "size": size, **common} for rank, size in pairs]

    assert "did not come in time: 1, 2" in meet(ranks(0.1, (0, 3)))[0]
    assert "rank 0 has not come" in meet(ranks(0.1, (1, 3)))[0]
    for said in meet(ranks(60, (0, 2), (1, 3))):
        assert "rank 1 expects 3 ranks, and rank 0 expects 2" in said
    for said in meet(ranks(60, (0, 3), (1, 3), (1, 3))):
        assert "two processes are rank 1" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "both rank and size"),
        ({"rank": 2, "size": 2}, "no rank 2"),
        ({"rank": 0, "size": 0}, "at least one rank"),
        ({"rank": 0, "size": 2}, "no rendezvous"),
        ({"rank": 1, "size": 2, "rendezvous": "tcp://127.0.0.1"}, "write HOST:PORT"),
        ({"rank": 0, "size": 2, "rendezvous": "/no/such/folder"}, "does not exist"),
        ({"timeout": float("nan")}, "above zero"),
        ({"group": "pure_nccl"}, "a torch process group"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gpumemd.create_communicator(**options)
