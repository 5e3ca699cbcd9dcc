"""DistributedFusedAdam, against the unsharded optimizers and a float64 reference."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import zero_cases as cases
from ranks import Crew, in_threads
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpumemd
from gpumemd.optimizers import DistributedFusedAdam, FusedAdam
from gpumemd.optimizers._zero.shards import Shards

GPU = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("case", cases.ALL)
def test_on_the_host(case, size):
    in_threads(size, lambda comm: case(comm, "cpu"))


def join(state, size, directory, backend=None):
    if backend is None:
        options = {"rank": state["rank"], "size": size, "rendezvous": directory, "timeout": 60}
        state["comm"] = gpumemd.create_communicator(**options)
    else:
        store = f"file://{directory}/store"
        dist.init_process_group(backend, store, rank=state["rank"], world_size=size)
        state["comm"] = gpumemd.create_communicator()


def run_case(state, case, device):
    case(state["comm"], device)
    return state["comm"].backend(device)


@GPU
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_with_nccl(size, tmp_path):
    # Ranks share the GPU by time slices, so the groups divide most of the cases among them.
    chosen = cases.ALL if size == 1 else dict.fromkeys(cases.ALL[:1] + cases.ALL[4 - size :: 3])
    with Crew(size) as crew:
        crew.run(join, size, tmp_path)
        for case in chosen:
            assert all("NCCL" in name for name in crew.run(run_case, case, "cuda"))


def with_the_default_group(_comm, device):
    p = nn.Parameter(torch.ones(40, device=device))
    optimizer = DistributedFusedAdam([p], lr=0.1)
    (p * (1 - 2 * dist.get_rank())).sum().backward()
    optimizer.step()
    assert p.tolist() == pytest.approx([1.1] * 40)


def test_with_a_torch_process_group(device, tmp_path):
    with Crew(3) as crew:
        crew.run(join, 3, tmp_path, "nccl" if device == "cuda" else "gloo")
        for case in (with_the_default_group, cases.ALL[1], cases.overflow_on_one_rank):
            assert all("torch" in name for name in crew.run(run_case, case, device))


def pruned_by_asp(comm, device):
    """ASP permutes channels, so it must move the sharded state too."""
    results = []
    for sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).to(device).bfloat16()
        ps = list(model.parameters())
        optimizer = cases.summing(comm, ps) if sharded else cases.unsharded(ps)
        ranks = [comm.rank] if sharded else range(comm.size)
        cases.train(optimizer, ps, ranks, [0])
        bias = ps[1].detach().clone()
        gpumemd.sparsity.ASP.prune_trained_model(
            model, optimizer, example_inputs=ps[0].detach()[:2].clone()
        )
        assert not torch.equal(ps[1], bias)
        cases.train(optimizer, ps, ranks, [1, 2])
        assert (ps[2].view(-1, 4) == 0).sum(1).eq(2).all()
        results.append((ps, cases.states(optimizer)))
    torch.testing.assert_close(*results, **cases.EXACTLY)


def test_asp_prunes_as_it_does_unsharded(tmp_path):
    with Crew(2) as crew:
        crew.run(join, 2, tmp_path)
        crew.run(run_case, pruned_by_asp, "cpu")


def in_a_registered_pool(comm, device):
    ours, theirs = cases.parameters(device), cases.parameters(device)
    contiguous = {"contiguous_grad_buffer": True, "contiguous_param_buffer": True}
    sharded = cases.summing(comm, ours, nccl_ub=True, **contiguous)
    cases.train(sharded, ours, [comm.rank], range(3))
    cases.train(cases.unsharded(theirs), theirs, range(comm.size), range(3))
    torch.testing.assert_close(ours, theirs, **cases.EXACTLY)
    assert sorted(sharded.pool.names()) == ["exchange", "weights"]
    weights = sharded.pool.tensor("weights")
    assert 0 <= ours[5].data_ptr() - weights.data_ptr() < weights.nbytes


def test_nccl_ub_puts_the_buffers_in_a_registered_pool(daemon, device, tmp_path):
    with Crew(2) as crew:
        crew.run(join, 2, tmp_path)
        crew.run(run_case, in_a_registered_pool, device)


def behind_a_busy_gpu(comm, _device):
    """The host runs far ahead, on two streams, so that a missing wait gives wrong weights."""
    results = []
    for sharded in (True, False):
        ps = [nn.Parameter(torch.ones(1 << 19, device="cuda")) for _ in range(6)]
        options = {"bucket_cap_mb": 3, "overlap_param_sync": True}
        optimizer = cases.summing(comm, ps, **options) if sharded else cases.unsharded(ps)
        other, seen = torch.cuda.Stream(), []
        for step in range(4):
            optimizer.zero_grad()
            for rank in [comm.rank] if sharded else range(comm.size):
                other.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(other):
                    first = (ps[0] * (rank + step - 2)).sum()
                torch.cuda.current_stream().wait_stream(other)
                loss = first + sum((p * (i - rank * step)).sum() for i, p in enumerate(ps[1:]))
                with torch.cuda.stream(other):
                    torch.cuda._sleep(10**7)
                loss.backward()
            torch.cuda._sleep(10**7 * comm.rank)
            optimizer.step()
            seen.append([p.detach().clone() for p in reversed(ps)])
        results.append(seen)
    torch.testing.assert_close(*results, **cases.EXACTLY)


def in_a_cuda_graph(comm, _device):
    results = []
    for captured in (True, False):
        p, x = nn.Parameter(torch.ones(5000, device="cuda")), torch.ones(5000, device="cuda")
        optimizer = cases.summing(comm, [p, nn.Parameter(x[:0])], capturable=True, max_grad_norm=1)

        def iterate(p=p, x=x, optimizer=optimizer):
            optimizer.zero_grad()
            (p * x).sum().backward()
            optimizer.step()

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            iterate()
            iterate()
        if captured:
            with torch.cuda.graph(graph, stream=stream):
                iterate()
        torch.cuda.synchronize()
        for step in range(3):
            x.fill_(comm.rank - step)
            optimizer.param_groups[0]["lr"].mul_(2)
            graph.replay() if captured else iterate()
        results.append(p.detach().clone())
    torch.testing.assert_close(*results, **cases.EXACTLY)


@GPU
@pytest.mark.parametrize("case", [behind_a_busy_gpu, in_a_cuda_graph])
def test_streams_and_graphs(case, tmp_path):
    with Crew(2) as crew:
        crew.run(join, 2, tmp_path)
        crew.run(run_case, case, "cuda")


def test_a_thousand_steps_stay_with_float64():
    def body(comm):
        random = cases.generator(0)
        sizes = torch.randint(1, 200, (4,), generator=random).tolist()
        weights = torch.randn(sum(sizes), generator=random)
        ps = [nn.Parameter(part.clone()) for part in weights.split(sizes)]
        optimizer = DistributedFusedAdam(ps, weight_decay=0.1, process_group=comm)
        w, m, v = weights.double(), 0, 0
        for step in range(1, 1001):
            every = torch.randn(comm.size, len(w), generator=random)
            for p, g in zip(ps, every[comm.rank].split(sizes), strict=True):
                p.grad = g
            optimizer.step()
            g = every.double().mean(0)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            direction = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
            w = w - 1e-3 * (direction + 0.1 * w)
        torch.testing.assert_close(torch.cat(ps).double(), w, rtol=3e-5, atol=1e-6)

    in_threads(2, body)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_rank_holds_its_share_with_little_padding(size):
    def body(comm):
        ps = list(nn.Transformer(96, 4, 2, 2, 301, batch_first=True).bfloat16().parameters())
        optimizer = DistributedFusedAdam(ps, process_group=comm, bucket_cap_mb=0.25)
        return sum(p.numel() for p in ps), optimizer.buffer_bytes()

    for count, held in in_threads(size, body):
        assert held["state"] == pytest.approx(12 * count / size, rel=0.02)
        assert held["exchange"] - 2 * 2**18 == pytest.approx(4 * count / size, rel=0.02)


def test_buckets_start_during_backward_in_the_order_that_it_took():
    def body(comm):
        layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
        by_kind = [{"params": [getattr(m, name) for m in layers]} for name in ("weight", "bias")]
        optimizer = DistributedFusedAdam(by_kind, process_group=comm, bucket_cap_mb=0.002)
        made, alive = [], []
        for step in range(2):
            hidden = layers[0](torch.ones(32))
            hidden.register_hook(lambda _: alive.append([each() is not None for each in made]))
            if step == 1:
                layers[3].weight.register_hook(lambda g: keep_track(g, made))
            layers[1:](hidden).sum().backward()
            optimizer.step()
        assert alive == [[], [False]]

    def keep_track(gradient, made):
        gradient = gradient.contiguous().clone()
        made.append(weakref.ref(gradient.untyped_storage()))
        return gradient

    in_threads(2, body)


def test_nested_backward_passes_make_one_round(monkeypatch):
    rounds, finish = [], Shards.finish_gradients
    monkeypatch.setattr(Shards, "finish_gradients", lambda self: rounds.append(finish(self)))

    def body(comm):
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        optimizer = DistributedFusedAdam(layers.parameters(), process_group=comm)
        for _ in range(2):
            x = torch.ones(4, requires_grad=True)
            for layer in layers:
                x = checkpoint(layer, x, use_reentrant=True)
            x.sum().backward()
            assert not any(map(cases.has_values, optimizer.parameters()))

    in_threads(2, body)
    assert len(rounds) == 2 * 2


def test_a_new_optimizer_takes_over_and_an_old_one_is_freed():
    def body(comm):
        p = nn.Parameter(torch.ones(32))
        old = DistributedFusedAdam([p], process_group=comm, overlap_param_sync=True)
        old.init_params()
        new = DistributedFusedAdam([p], lr=0.1, process_group=comm)
        p.sum().backward()
        new.step()
        assert p.tolist() == pytest.approx([0.9] * 32)
        gone = weakref.ref(new)
        del new
        gc.collect()
        assert gone() is None

    in_threads(2, body)


def test_a_lone_rank_follows_gradients_that_move_change_layout_or_vanish(device):
    ours, theirs = ([nn.Parameter(torch.ones(3, 3, device=device)) for _ in "ab"] for _ in "ab")
    optimizers = DistributedFusedAdam(ours), FusedAdam(theirs)
    held = []
    for step, change in enumerate([torch.clone, torch.clone, torch.t, torch.clone, lambda _: None]):
        held.append(cases.gradient(ours[0], step))
        for ps, optimizer in zip((ours, theirs), optimizers, strict=True):
            ps[0].grad, ps[1].grad = change(held[-1]), held[-1]
            optimizer.step()
        torch.testing.assert_close(ours, theirs, **cases.EXACTLY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "no amsgrad"),
        ({"lr": -1}, "lr is -1"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"param_sync_dtype": torch.uint8}, "param_sync_dtype is torch.uint8"),
        ({"bucket_cap_mb": 0}, "above 0"),
        ({"store_param_remainders": True}, "store_params=False"),
        ({"with_scaled_states": True}, "16 bits"),
        ({"device": "cuda"}, "move them to cuda"),
        ({"params": [torch.ones(2).double()]}, "float64"),
        ({"params": [torch.ones(4)[::2]]}, "no gaps"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(gpumemd.InvalidArgumentError, match=message):
        DistributedFusedAdam(**{"params": [torch.ones(2)], **options})


def test_bad_calls_are_refused_and_change_nothing():
    p, frozen = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4), requires_grad=False)
    optimizer = DistributedFusedAdam([p, frozen], lr=0.1)
    p.grad = torch.ones(4)
    optimizer.step()
    good = optimizer.state_dict()
    short = {**good, "state": {0: {**good["state"][0], "exp_avg": torch.ones(3)}}}
    for call, message in [
        (lambda: optimizer.load_state_dict(short), "exp_avg of parameter 0"),
        (lambda: optimizer.load_state_dict(None), "whole state"),
        (lambda: optimizer.load_state_dict({**good, "param_groups": []}), "saved groups"),
        (
            lambda: optimizer.load_state_dict({**good, "gpumemd_sharding": {"version": 2}}),
            "upgrade",
        ),
        (lambda: optimizer.grad_norm([torch.ones(1)]), "not a parameter"),
        (lambda: optimizer.grad_norm(norm_type=1), "only 2"),
        (lambda: optimizer.grad_buffer_view(p), "no gradient buffer"),
        (lambda: optimizer.add_param_group({"params": [torch.ones(1).double()]}), "float64"),
    ]:
        with pytest.raises(gpumemd.Error, match=message):
            call()
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
    p.grad = p.grad.to_sparse()
    with pytest.raises(gpumemd.Error, match="sparse"):
        optimizer.step()
    p.grad, frozen.requires_grad_().grad = None, torch.ones(4)
    with pytest.raises(gpumemd.Error, match="was frozen"):
        optimizer.step()
    frozen.requires_grad_(False)
    torch.testing.assert_close(optimizer.state_dict(), good, **cases.EXACTLY)
    for data in (p.detach()[:2], p.detach().clone()):
        p.data = data
        p.grad = torch.ones_like(p)
        with pytest.raises(gpumemd.Error, match="has moved"):
            optimizer.step()
