"""Masks, the channel search and the compressed form, against plain PyTorch and NumPy."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from gpumemd import InvalidArgumentError
from gpumemd.sparsity import compress, create_mask, packed_mask, search_channel_order

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
PAIRS = [[i in pair for i in range(4)] for pair in itertools.combinations(range(4), 2)]
BLOCKS = np.array([rows for rows in itertools.product(PAIRS, repeat=4) if max(np.sum(rows, 0)) < 3])


def greedy(block):
    kept = np.zeros((4, 4), bool)
    for place in np.argsort(-block.ravel(), kind="stable"):
        row, column = divmod(place, 4)
        kept[row, column] = kept[row].sum() < 2 and kept[:, column].sum() < 2
    return kept


def reference(weight, pattern, dim=1):
    matrices = weight.abs().double().movedim((1 - dim, dim), (-2, -1))
    if pattern == "m4n2_1d":
        groups = matrices.unflatten(-1, (-1, 4))
        kept = (groups.argsort(descending=True, stable=True).argsort() < 2).flatten(-2)
    else:
        blocks = matrices.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4)).transpose(-3, -2)
        flat = blocks.reshape(-1, 4, 4).numpy()
        if pattern == "m4n2_2d_best":
            chosen = BLOCKS[np.einsum("bij,pij->bp", flat, BLOCKS).argmax(1)]
        else:
            chosen = np.array([greedy(block) for block in flat])
        kept = torch.tensor(chosen).view(blocks.shape).transpose(-3, -2).reshape(matrices.shape)
    return kept.movedim((-2, -1), (1 - dim, dim))


def weights(dtype):
    """With and without ties, in every memory order, and at an odd address."""
    torch.manual_seed(0)
    for make in (torch.randn, lambda *shape: torch.randint(-2, 3, shape) / 4):
        yield make(40, 528).to(dtype), 1
        yield make(4, 12).to(dtype), 1
        yield make(16, 24).to(dtype), 0
        yield make(16, 8).to(dtype).t(), 1
        yield make(8, 12, 3).to(dtype), 1
        yield make(8, 8, 3, 3).to(dtype, memory_format=torch.channels_last), 1
        yield make(4, 8, 2, 3, 1).to(dtype), 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["m4n2_1d", "m4n2_2d_best", "m4n2_2d_greedy"])
def test_masks_match_a_reference_ties_included(device, pattern, dtype):
    for weight, dim in weights(dtype):
        mask = create_mask(weight.to(device), pattern, dim=dim)
        assert torch.equal(mask.cpu(), reference(weight, pattern, dim)), (weight.shape, dim)


def test_masks_of_misaligned_and_strided_views(device):
    base = torch.randn(8 * 64 + 1, device=device).half()
    for view in (base[1:].view(8, 64), base[1:].view(8, 64)[:, ::2]):
        assert torch.equal(create_mask(view).cpu(), reference(view.cpu(), "m4n2_1d"))


def test_the_best_2d_mask_gives_up_a_large_weight(device):
    block = torch.tensor([[9, 8, 1, 1], [8, 7, 1, 1], [7, 6, 5, 1], [1, 1, 4, 3.0]], device=device)
    expected = [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]]
    assert create_mask(block, "m4n2_2d_best").int().tolist() == expected


def test_packed_bits_are_in_memory_order(device):
    weight = torch.tensor([1, 2, 3, 4, 4, 3, 2, 1, 0, 5, 0, -5.0], device=device)
    assert packed_mask(weight).tolist() == [0b0011_1100, 0b1010]


@pytest.mark.gpu
def test_a_mask_of_more_than_two_billion_weights():
    weight = torch.zeros(2**31 + 32, dtype=torch.bfloat16, device="cuda")
    weight[-2:] = 1
    packed = packed_mask(weight)
    assert packed[-1] == 0xC3
    assert (packed[:-1] == 0x33).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["m4n2_1d", "m4n2_2d_best"])
def test_only_non_finite_weights_are_refused(device, dtype, pattern):
    weight = torch.full((8, 16), torch.finfo(dtype).max, dtype=dtype, device=device)
    assert create_mask(weight, pattern).sum() == 64
    for place, bad in enumerate([float("nan"), float("inf"), -float("inf"), float("nan")]):
        damaged = weight.clone()
        damaged[7, 12 + place] = bad
        with pytest.raises(InvalidArgumentError, match="infinity or a NaN"):
            create_mask(damaged, pattern)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_mask(torch.ones(4, 6)), "no groups of 4"),
        (lambda: create_mask(torch.ones(())), "no groups of 4"),
        (lambda: create_mask(torch.ones(6, 4), "m4n2_2d_best"), "no 4x4 blocks"),
        (lambda: create_mask(torch.ones(4, 4), "m4n1"), "choose from m4n2_1d"),
        (lambda: create_mask(torch.ones(4, 4).double()), "convert it"),
        (lambda: create_mask(torch.ones(4, 4, device="meta")), "is on meta"),
        (lambda: search_channel_order(torch.ones(4, 6)), "multiple of 4"),
        (lambda: search_channel_order(torch.ones(8)), "real matrix"),
        (lambda: search_channel_order(torch.ones(4, 8) / 0), "row 0 holds an infinity"),
        (lambda: search_channel_order(torch.ones(4, 8), seconds=-1), "time budget"),
        (lambda: search_channel_order(torch.ones(4, 8), effort=0), "effort"),
        (lambda: compress(torch.ones(4, 4)), "more than 2 nonzeros"),
        (lambda: compress(torch.zeros(1, 4)), "multiple of 8"),
        (lambda: compress(torch.tensor([0, 0, 1, torch.inf] * 2), int8=True), "infinity"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


def kept(matrix, order=slice(None)):
    groups = np.abs(matrix[:, order]).reshape(len(matrix), -1, 4)
    return np.sort(groups)[..., 2:].sum()


def test_the_search_beats_the_best_published_order():
    matrix = np.random.RandomState(1).rand(128, 64)
    found = search_channel_order(matrix)
    assert sorted(found.order.tolist()) == list(range(64))
    assert kept(matrix, found.order) > 2921.947
    assert found.kept_after == pytest.approx(kept(matrix, found.order))
    assert found.kept_before == pytest.approx(kept(matrix))
    assert found.bound == pytest.approx(np.sort(matrix)[:, 32:].sum())


def test_a_tenth_of_the_default_effort_beats_apex_on_a_large_matrix():
    matrix = np.random.RandomState(1).randn(768, 768)
    assert search_channel_order(matrix, effort=0.1).efficacy > 0.184


@pytest.mark.parametrize("outliers", [3, 32])
def test_outlier_columns_do_not_hide_the_others(outliers):
    def scaled(factor):
        matrix = np.random.RandomState(0).randn(64, 128)
        matrix[:, : 4 * outliers : 4] *= factor
        return matrix

    matrix = scaled(1e4)
    own, mild = (kept(matrix, search_channel_order(m).order) for m in (matrix, scaled(10)))
    assert own - kept(matrix) > 0.95 * (mild - kept(matrix)) > 0


def swapped_greedily(matrix):
    """What 2:4 keeps after making the best swap of two columns, until none gains."""
    matrix = np.abs(matrix)
    group = np.arange(matrix.shape[1]) // 4
    while True:
        groups = matrix.reshape(len(matrix), -1, 4)
        medians = np.stack([np.median(np.delete(groups, k, 2), 2) for k in range(4)], 2)
        placed = np.maximum(medians.reshape(len(matrix), -1, 1), matrix[:, None]).sum(0)
        gains = placed + placed.T - placed.diagonal() - placed.diagonal()[:, None]
        gains[group == group[:, None]] = 0
        i, j = np.unravel_index(gains.argmax(), gains.shape)
        if gains[i, j] < 1e-7:
            return kept(matrix)
        matrix[:, [i, j]] = matrix[:, [j, i]]


def spikes(random, shape, share, rest=1e-4):
    return np.where(random.rand(*shape) < share, 1, rest)


# Each multiplies a normal matrix.
KINDS = {
    "normal": lambda r: 1,
    "5% large": lambda r: spikes(r, (128, 64), 0.05),
    "15% large": lambda r: spikes(r, (128, 64), 0.15),
    "20% large": lambda r: spikes(r, (128, 64), 0.2),
    "20% nonzero": lambda r: spikes(r, (128, 64), 0.2, 0),
    "10% thirty times larger": lambda r: spikes(r, (128, 64), 0.1, 1 / 30),
    "cauchy": lambda r: 1 / r.randn(128, 64),
    "lognormal": lambda r: r.lognormal(0, 3, (128, 64)),
    "outlier rows": lambda r: spikes(r, (128, 1), 0.05, 1e-2),
    "outlier columns": lambda r: spikes(r, (64,), 0.2),
    "outlier rows and columns": lambda r: spikes(r, (128, 1), 0.05, 1e-2) * spikes(r, (64,), 0.2),
    "outlier columns, 15% large": lambda r: spikes(r, (64,), 0.2) * spikes(r, (128, 64), 0.15),
    "uneven rows and columns": lambda r: r.lognormal(0, 2, (128, 1)) * r.lognormal(0, 2, 64),
}


@pytest.mark.parametrize("kind", [*KINDS, "rank 1", "rank 4"])
def test_the_search_does_as_well_as_greedy_swaps(kind):
    random = np.random.RandomState(0)
    if kind in KINDS:
        matrix = random.randn(128, 64) * KINDS[kind](random)
    else:
        matrix = random.randn(128, int(kind[-1])) @ random.randn(int(kind[-1]), 64)
    gain = kept(matrix, search_channel_order(matrix).order) - kept(matrix)
    # Beside large values, 8 bits cannot rank those that are 10,000 times smaller.
    unseen = 1e-4 * kept(matrix) if kind == "5% large" else 0
    assert gain >= 0.99 * (swapped_greedily(matrix) - kept(matrix)) - unseen > 0


def partitions(columns):
    if not columns:
        yield []
    for others in itertools.combinations(columns[1:], 3):
        for rest in partitions([c for c in columns[1:] if c not in others]):
            yield [columns[0], *others, *rest]


@pytest.mark.parametrize("kind", ["normal", "heavy tails", "one large row", "offset", "tiny"])
def test_the_search_finds_the_optimum_of_small_matrices(kind):
    random = np.random.RandomState(2)
    matrix = random.randn(24, 12)
    matrix = {
        "normal": matrix,
        "heavy tails": random.standard_cauchy((24, 12)),
        "one large row": matrix * np.array([30] + [1] * 23)[:, None],
        "offset": matrix + 1000,
        "tiny": matrix * 1e-30,
    }[kind]
    best = max(kept(matrix, order) for order in partitions(list(range(12))))
    gain = kept(matrix, search_channel_order(matrix).order) - kept(matrix)
    assert gain >= 0.99 * (best - kept(matrix)) > 0


def test_the_search_recovers_a_shuffled_sparse_matrix():
    torch.manual_seed(0)
    matrix = torch.randn(128, 128)
    shuffled = (matrix * create_mask(matrix))[:, torch.randperm(128)]
    assert search_channel_order(shuffled).efficacy > 0.999


@pytest.mark.parametrize("matrix", [torch.zeros(8, 16), torch.ones(0, 8), torch.randn(8, 4)])
def test_with_nothing_to_gain_the_order_stays(matrix):
    assert search_channel_order(matrix).order.tolist() == list(range(matrix.shape[1]))


@pytest.mark.parametrize("shape", [(200, 300), (520, 724)])
def test_the_order_depends_on_the_seed_and_not_on_device_or_threads(device, shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    found = search_channel_order(matrix.to(device), effort=0.01)
    assert found.efficacy > 0.1
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert torch.equal(search_channel_order(matrix, effort=0.01).order, found.order.cpu())
    finally:
        torch.set_num_threads(threads)
    assert not torch.equal(
        search_channel_order(matrix, effort=0.01, seed=1).order, found.order.cpu()
    )


def test_a_budget_ends_the_search_and_an_error_in_progress_cancels_it():
    matrix = torch.randn(64, 64)
    # Without the budget, this effort would take for ever, and that one would gain.
    search_channel_order(matrix, seconds=0.05, effort=1e9)
    assert search_channel_order(matrix, seconds=0).order.tolist() == list(range(64))

    def interrupt(_done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search_channel_order(matrix, seconds=1e6, progress=interrupt)


@pytest.mark.parametrize("dtype", DTYPES)
def test_compression_is_exact_and_int8_keeps_the_pattern(device, dtype):
    for weight, dim in weights(dtype):
        sparse = (weight * reference(weight, "m4n2_1d", dim)).to(device)
        packed = compress(sparse, dim=dim)
        assert packed.nbytes == sparse.nbytes // 2 + sparse.numel() // 8
        assert torch.equal(packed.decompress(), sparse)

        quantized = compress(sparse, dim=dim, int8=True)
        rows = sparse.cpu().float().movedim(1 - dim, 0).flatten(1)
        scales = rows.abs().amax(1, keepdim=True) / 127
        expected = ((rows / scales).round() * scales).to(dtype)
        assert quantized.values.dtype == torch.int8
        assert torch.equal(quantized.metadata, packed.metadata)
        assert torch.equal(quantized.decompress().cpu().movedim(1 - dim, 0).flatten(1), expected)


def test_the_compressed_layout_and_its_damage(device):
    packed = compress(torch.tensor([[0, 5, 0, -6, 0, 0, 7, 0.0]], device=device))
    assert packed.values.tolist() == [[5, -6, 0, 7]]
    assert packed.metadata.tolist() == [0b1000_1101]
    with pytest.raises(InvalidArgumentError, match="out of order"):
        dataclasses.replace(packed, metadata=packed.metadata * 0).decompress()
    with pytest.raises(InvalidArgumentError, match="do not make"):
        dataclasses.replace(packed, shape=(2, 8)).decompress()
    assert not compress(torch.zeros(2, 8, device=device), int8=True).decompress().any()
