"""What every rank checks of each collective, on any back end, against float64 or int64."""

import pytest
import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def draw(rank, shape, dtype, seed=0):
    """Any rank can work out what another holds. Products of four stay within int8."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
    return torch.randint(-3 if dtype.is_signed else 0, 4, shape, generator=generator).to(dtype)


def assert_reduced(result, rows, op):
    rows = torch.stack(rows)
    wide = rows.double() if rows.is_floating_point() else rows.long()
    expected = {
        "sum": wide.sum(0),
        "mean": wide.sum(0).div(
            len(rows), rounding_mode=None if rows.is_floating_point() else "trunc"
        ),
        "min": wide.amin(0),
        "max": wide.amax(0),
        "product": wide.prod(0),
    }[op]
    assert (result.dtype, result.shape) == (rows.dtype, expected.shape)
    if not rows.is_floating_point() or op in ("min", "max"):
        assert torch.equal(result.cpu(), expected.to(rows.dtype)), (op, rows.dtype)
        return
    # One rounding for each rank, of a value no larger than this.
    scale = expected.abs() if op == "product" else wide.abs().sum(0)
    info = torch.finfo(rows.dtype)
    bound = len(rows) * info.eps * (scale + 16 * info.smallest_normal)
    assert ((result.cpu().double() - expected).abs() <= bound).all(), (op, rows.dtype)


def reductions(comm, device):
    size, rank = comm.size, comm.rank
    for dtype in FLOATS + INTEGERS:
        for seed, op in enumerate(("sum", "mean", "min", "max", "product")):
            rows = [draw(each, (size, 37), dtype, seed) for each in range(size)]
            assert_reduced(comm.all_reduce(rows[rank].to(device, copy=True), op), rows, op)
            part = comm.reduce_scatter(rows[rank].to(device), op)
            assert_reduced(part, [row[rank : rank + 1] for row in rows], op)
            root = seed % size
            reduced = comm.reduce(rows[rank].to(device, copy=True), root, op)
            if rank == root:
                assert_reduced(reduced, rows, op)
            else:
                assert torch.equal(reduced.cpu(), rows[rank])


def sizes(comm, device):
    """Empty, fewer elements than ranks, and more than the host reduces in one round."""
    for shape in ((), (0,), (1,), (comm.size + 1,), (2_100_001,)):
        rows = [draw(each, shape, torch.float32) for each in range(comm.size)]
        assert_reduced(comm.all_reduce(rows[comm.rank].to(device, copy=True)), rows, "sum")


def moves(comm, device):
    size, rank = comm.size, comm.rank
    for dtype in (torch.bfloat16, torch.bool, torch.int16, torch.complex64):
        rows = [draw(each, (size, 5), torch.int32).to(dtype) for each in range(size)]
        own = rows[rank].to(device)
        assert torch.equal(comm.broadcast(own.clone(), size - 1).cpu(), rows[-1])
        assert torch.equal(comm.all_gather(own).cpu(), torch.stack(rows))
        assert torch.equal(comm.all_to_all(own).cpu(), torch.stack(rows)[:, rank])
        passed = comm.send_recv(own, (rank + 1) % size, (rank - 1) % size)
        assert torch.equal(passed.cpu(), rows[rank - 1])
        if rank == 0 and size > 1:
            comm.send(own, size - 1)
        elif rank == size - 1 > 0:
            assert torch.equal(comm.recv(torch.empty_like(own), 0).cpu(), rows[0])
    assert comm.all_gather_object({"é": "x" * rank}) == [{"é": "x" * r} for r in range(size)]
    comm.barrier()


def views(comm, device):
    """Strided tensors, and the in-place forms of all-gather and reduce-scatter."""
    size, rank = comm.size, comm.rank
    rows = [draw(each, (size, 6), torch.float32) for each in range(size)]
    whole = rows[rank].to(device, copy=True)
    comm.all_reduce(whole[:, ::2].T)
    assert_reduced(whole[:, ::2], [row[:, ::2] for row in rows], "sum")
    assert torch.equal(whole[:, 1::2].cpu(), rows[rank][:, 1::2])

    whole = rows[rank].to(device, copy=True)
    comm.reduce_scatter(whole, out=whole[rank])
    comm.all_gather(whole[rank], out=whole)
    assert_reduced(whole, rows, "sum")
    with pytest.raises(ValueError, match="overlap"):
        comm.all_to_all(whole, out=whole)


def splits(comm, device):
    members = list(range(comm.rank % 2, comm.size, 2))
    with comm.split(comm.rank % 2) as part:
        assert (part.rank, part.size) == (members.index(comm.rank), len(members))
        assert part.all_gather(torch.tensor(comm.rank, device=device)).tolist() == members
    with comm.split(None if comm.rank == 0 else 7) as part:
        assert part.size == (1 if comm.rank == 0 else comm.size - 1)


ALL = (reductions, sizes, moves, views, splits)
