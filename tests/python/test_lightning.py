"""gpumemd.lightning: a fit that is killed ends bit for bit as the same fit without gpumemd."""

import functools
import importlib
import importlib.util
import os
import random
import shutil
import signal

import lives
import pytest
from ranks import Crew

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")


def in_server(_state, directory, script, ranks, arguments, named):
    """Only this process imports Lightning, which takes seconds."""
    os.environ["GPUMEMD_DIR"] = directory
    function = getattr(importlib.import_module("lightning_job"), script)
    return lives.launch(functools.partial(function, **named), *arguments, ranks=ranks)


@pytest.fixture(scope="module")
def server():
    with Crew(1) as crew:
        yield crew


def launcher(crew, daemon):
    def launch(*arguments, script="fit", ranks=1, **named):
        return crew.run(in_server, str(daemon), script, ranks, arguments, named)[0]

    return launch


@pytest.fixture
def launch(server, daemon):
    return launcher(server, daemon)


def assert_same(found, expected):
    assert found is not None
    for own, reference in zip(found, expected, strict=True):
        assert isinstance(own, dict) and isinstance(reference, dict), (own, reference)
        for key, value in reference.items():
            assert own[key] == value, key


def check_kills(launch, tmp_path, case, deaths, options=None, **named):
    """Returns the unbroken run's results."""
    expected = launch(tmp_path / "plain", case, **named)
    options = options or {"copy_every": 1}
    for death in deaths:
        assert launch(tmp_path / "killed", case, options, death, **named) is None, death
    assert_same(launch(tmp_path / "killed", case, options, **named), expected)
    return expected


# Each is a hook, and the call of it in which that process dies.
EVERYWHERE = [
    ("on_after_backward", 4),
    ("on_validation_batch_end", 1),
    ("on_train_epoch_end", 1),
    ("after saving", 1),
    ("on_train_epoch_start", 1),
    ("on_train_batch_end", 4),
    ("on_train_batch_start", 5),
    ("on_train_end", 1),
    ("after fit", 1),
]
SOME = [("on_train_batch_start", 3), ("on_validation_end", 1), ("on_train_batch_end", 5)]
BETWEEN_EPOCHS = [
    ("on_train_epoch_start", 2),
    ("on_train_batch_start", 2),
    ("on_train_epoch_start", 2),
]
BEST_TWO = {"monitor": "val", "save_top_k": 2, "save_last": True}
USUAL = {"schedule": "step epoch plateau", "accumulate_grad_batches": 2, "save": BEST_TWO}
NO_CHECK = {"num_sanity_val_steps": 0}
# Loaders in which one epoch leaves something for the next.
WITH_MEMORY = ["sampler", "rotating", "rotating workers", "sized rotating workers"]
WITH_MEMORY += ["cursor workers", "stateful workers", "self-seeding"]

CASES = {
    # With a logger, each process has a new version's folder.
    "usual": (USUAL | {"cooling": 0.9, "logger": True, "enable_progress_bar": True}, EVERYWHERE),
    "gan": ({"gan": True, "data": "small", "limit_train_batches": 6}, EVERYWHERE),
    "ema, validation inside accumulation, max_steps": (
        USUAL | {"callback": "ema", "val_check_interval": 3, "max_steps": 8},
        [*SOME, ("on_validation_batch_end", 2), ("on_train_epoch_end", 1), ("on_train_end", 1)],
    ),
    "swa": (
        {"callback": "swa", "schedule": "epoch"},
        [*SOME, ("on_train_batch_start", 7), ("on_train_batch_start", 3), ("on_train_end", 1)],
    ),
    "early stopping, a scaler": (
        {"callback": "stop", "scaler": True, "max_epochs": 9},
        [*SOME, ("on_train_epoch_end", 3), ("on_train_end", 1)],
    ),
    "fine-tuning": ({"callback": "finetune"}, SOME),
    "persistent workers": (
        {"data": "workers"} | NO_CHECK,
        [*SOME, ("on_train_epoch_start", 1)],
    ),
    "a stream": ({"data": "stream"}, SOME),
    "two loaders": ({"data": "two"}, SOME),
    "a stateful loader": ({"data": "stateful"}, [*SOME, ("on_train_epoch_start", 1)]),
    **{kind: ({"data": kind} | NO_CHECK, BETWEEN_EPOCHS) for kind in WITH_MEMORY},
    **{
        f"{kind}, cut short": ({"data": kind, "limit_train_batches": 3} | NO_CHECK, BETWEEN_EPOCHS)
        for kind in ("workers", "stateful workers")
    },
    "reloaded data": (
        {"data": "growing", "reload_dataloaders_every_n_epochs": 2, "max_epochs": 5},
        [*SOME, ("on_train_batch_start", 5)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_killed_fit_ends_as_an_unbroken_one(name, launch, tmp_path):
    if "stateful" in name and not importlib.util.find_spec("torchdata"):
        pytest.skip("needs torchdata")
    check_kills(launch, tmp_path, *CASES[name])


DATA = [None, "small", "two", "stateful", "sampler", "stream", "rotating", "cursor", "workers"]
DATA += ["stateful workers", "cursor workers"]
CHOICES = {
    "data": DATA,
    "schedule": ["", "epoch", "epoch plateau"],
    "callback": [None, "ema", "stop", "finetune"],
    "max_steps": [-1, -1, 7],
    "limit_train_batches": [None, None, 3],
    "val_check_interval": [None, 2],
    "check_val_every_n_epoch": [1, 1, 2],
    "num_sanity_val_steps": [0, 2],
    "reload_dataloaders_every_n_epochs": [0, 0, 1],
    "precision": ["32-true", "bf16-mixed"],
    "gradient_clip_val": [None, 0.1],
    "save": [{"save_top_k": 0}, {"every_n_train_steps": 2, "save_last": True}],
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_fits_end_as_unbroken_ones_after_random_kills(seed, launch, tmp_path):
    chance = random.Random(seed)
    case = {key: chance.choice(values) for key, values in CHOICES.items()}
    if case["callback"] != "finetune":
        case["accumulate_grad_batches"] = chance.choice([1, 2])
    expected = launch(tmp_path / "plain", case)
    hooks = [hook for hook, _ in EVERYWHERE[:-2]]
    for death in [*((chance.choice(hooks), chance.randint(1, 3)) for _ in range(3)), (None, 1)]:
        print(case, death)
        if (found := launch(tmp_path / "killed", case, {"copy_every": 1}, death)) is not None:
            break
    assert_same(found, expected)


@pytest.mark.parametrize(("limit", "warns"), [(None, False), (1, True)])
def test_a_successor_says_if_a_streams_workers_cannot_go_on(launch, tmp_path, limit, warns):
    case = {"data": "rotating workers", "limit_train_batches": limit, "max_epochs": 2}
    case |= {"limit_val_batches": 0}
    assert launch(tmp_path, case, {"copy_every": 1}, ("on_train_epoch_start", 2)) is None
    (said,) = launch(tmp_path, case, {}, script="warnings_of_fit")
    assert ["may repeat samples" in each for each in said] == [True] * warns


def test_a_metric_that_keeps_every_batch_does_not_slow_the_commits(launch, tmp_path):
    case = {"data": "long", "max_epochs": 1}
    assert launch(tmp_path, case, {}, script="warnings_of_fit") == [[]]


def test_a_stream_with_a_state_is_not_read_again(launch, tmp_path):
    check_kills(launch, tmp_path, {"data": "cursor"}, [("on_train_batch_start", 9)])
    plain, killed = ((tmp_path / n / "read.txt").read_text().split() for n in ("plain", "killed"))
    # Again: the batch in hand, the one read ahead, and the first, which precedes the job's start.
    assert len(killed) == len(plain) + 3 * 4


@pytest.mark.parametrize(
    "case", [USUAL, {"gan": True, "limit_train_batches": 4}], ids=["ddp", "gan"]
)
def test_two_ranks_end_as_unbroken_ones(case, launch, tmp_path):
    deaths = [("on_train_batch_start", 4), ("on_validation_end", 1), ("on_train_epoch_start", 1)]
    first, second = check_kills(launch, tmp_path, case | {"data": "small"}, deaths, ranks=2)
    assert first["draws"] != second["draws"]


def test_the_other_package_works_too(daemon, monkeypatch, tmp_path):
    if not importlib.util.find_spec("pytorch_lightning"):
        pytest.skip("needs pytorch_lightning")
    monkeypatch.setenv("LIGHTNING_PACKAGE", "pytorch_lightning")
    with Crew(1) as crew:
        check_kills(launcher(crew, daemon), tmp_path, USUAL | {"callback": "ema"}, SOME)


def test_a_validation_or_an_epochs_end_that_is_done_is_not_done_again(launch, tmp_path):
    deaths = [("on_train_batch_start", 3), ("on_validation_batch_end", 2)]
    deaths += [("on_train_epoch_end", 1), ("on_train_epoch_start", 1)]
    deaths += [("on_validation_end", 1, signal.SIGTERM), ("on_train_epoch_end", 1, signal.SIGTERM)]
    deaths += [("on_train_end", 1)]
    check_kills(launch, tmp_path, {"val_check_interval": 2}, deaths)
    done = [(tmp_path / name / "done.txt").read_text() for name in ("plain", "killed")]
    assert done[0] == done[1]
    assert done[0].count("on_validation_end") == 6


EACH_EPOCH = {
    "schedule": "epoch",
    "save": {"dirpath": "saved", "save_top_k": -1, "save_last": True},
}
FIRST, SECOND = "saved/epoch=0-step=5.ckpt", "saved/epoch=1-step=10.ckpt"


def test_steps_lost_inside_an_update_are_done_again_with_the_same_bits(launch, tmp_path):
    deaths = [("on_train_batch_end", 8), ("on_train_batch_end", 9), ("after saving", 1)]
    check_kills(launch, tmp_path, EACH_EPOCH, deaths, {"copy_every": 1000}, ckpt_path="last")


def test_last_does_not_skip_the_end_of_the_last_epoch(launch, tmp_path):
    saving = {"dirpath": "saved", "every_n_train_steps": 4, "save_last": True}
    case = {"save": saving, "max_steps": 8, "callback": "ema", "val_check_interval": 3}
    deaths = [("on_validation_end", 2), ("after fit", 1)]
    check_kills(launch, tmp_path, case, deaths, ckpt_path="last")


def test_naming_the_newest_checkpoint_does_not_go_back_even_at_a_restart(launch, tmp_path):
    expected, folder = launch(tmp_path / "plain", EACH_EPOCH), tmp_path / "killed"
    assert launch(folder, EACH_EPOCH, {}, ("on_train_batch_start", 8)) is None
    assert launch(folder, EACH_EPOCH, {}, ("on_train_batch_start", 6), ckpt_path=FIRST) is None
    assert (folder / SECOND).exists()
    assert_same(launch(folder, EACH_EPOCH, {}, ckpt_path=FIRST), expected)


def test_naming_an_earlier_checkpoint_goes_back_once(launch, tmp_path):
    folder = tmp_path / "killed"
    assert launch(folder, EACH_EPOCH, {}, ("on_train_batch_start", 13)) is None
    shutil.copytree(folder, tmp_path / "plain")
    expected = launch(tmp_path / "plain", EACH_EPOCH, ckpt_path=FIRST)
    (folder / "done.txt").unlink()
    for death in [("on_train_batch_start", 3), ("on_train_batch_start", 6)]:
        assert launch(folder, EACH_EPOCH, {}, death, ckpt_path=FIRST) is None
    (found,) = launch(folder, EACH_EPOCH, {}, ckpt_path=FIRST)
    for key in ("events", "weights", "draws"):
        assert found[key] == expected[0][key]
    assert (folder / "done.txt").read_text().count("on_train_epoch_end") == 2
    assert SECOND in found["files"] and SECOND.replace(".", "-v1.") in found["files"]


def epochs_done(folder):
    """Since the last call."""
    lines = (folder / "done.txt").read_text().splitlines()
    (folder / "done.txt").unlink()
    return [int(line.split()[1]) // 5 for line in lines if "epoch_end" in line]


def test_a_checkpoint_that_one_launch_went_on_from_is_an_earlier_one_for_the_next(launch, tmp_path):
    case = EACH_EPOCH | {"max_epochs": 4}
    assert launch(tmp_path, case, {}, ("on_train_batch_start", 8), "a") is None
    assert epochs_done(tmp_path) == [1]
    for launch_id, epochs in [("b", [2]), ("b", [3]), ("c", [2]), ("c", [3])]:
        death = ("on_train_batch_start", 6)
        assert launch(tmp_path, case, {}, death, launch_id, ckpt_path=FIRST) is None
        assert epochs_done(tmp_path) == epochs


@pytest.mark.parametrize("options", [{}, {"go_back": True}])
def test_a_restart_on_another_node_does_not_go_back_again(
    launch, server, other_node, tmp_path, options
):
    case, death = EACH_EPOCH | {"max_epochs": 4}, ("on_train_batch_start", 7)
    assert launch(tmp_path, case, {}, ("on_train_batch_start", 13), "a") is None
    assert launch(tmp_path, case, options, death, "b", ckpt_path=FIRST) is None
    assert epochs_done(tmp_path) == [1, 2, 2]
    for epochs in ([3], [4]):
        launcher(server, other_node)(tmp_path, case, options, death, "b", ckpt_path=FIRST)
        assert epochs_done(tmp_path) == epochs


def test_the_best_checkpoint_is_an_earlier_one_and_a_periodic_one_is_not(launch, tmp_path):
    best = {"dirpath": "best", "filename": "best", "monitor": "step"}
    periodic = {"dirpath": "periodic", "every_n_train_steps": 7}
    case = EACH_EPOCH | {"also_save": [best, periodic], "max_epochs": 4}
    assert launch(tmp_path, case, {}, ("on_train_batch_start", 12)) is None
    assert epochs_done(tmp_path) == [1, 2]
    for path, epochs in [("periodic/epoch=1-step=7.ckpt", [3]), ("best/best.ckpt", [2])]:
        assert launch(tmp_path, case, {}, ("on_train_batch_start", 6), ckpt_path=path) is None
        assert epochs_done(tmp_path) == epochs


def test_a_fit_that_has_diverged_goes_on_from_its_last_finite_step(launch, tmp_path):
    expected, folder = launch(tmp_path / "plain", EACH_EPOCH), tmp_path / "killed"
    case, death = EACH_EPOCH | {"diverges_at": 7}, ("on_train_batch_start", 13)
    assert launch(folder, case, {"copy_every": 1}, death) is None
    (found,) = launch(folder, EACH_EPOCH, {}, ckpt_path="last")
    for key in ("events", "weights", "draws", "loop"):
        assert found[key] == expected[0][key]


@pytest.mark.parametrize("ckpt_path", [None, "last"])
def test_another_rate_is_refused_unless_it_is_applied(launch, tmp_path, ckpt_path):
    edited, apply = EACH_EPOCH | {"rate": 0.01}, {"changed": "apply"}
    assert launch(tmp_path, EACH_EPOCH, {}, ("on_train_batch_start", 8)) is None
    (error,) = launch(tmp_path, edited, {}, ckpt_path=ckpt_path)
    assert "was 0.05 and is now 0.01" in str(error)
    assert launch(tmp_path, edited, apply, ("on_train_batch_start", 1), ckpt_path=ckpt_path) is None
    (found,) = launch(tmp_path, edited, {}, ckpt_path=ckpt_path)
    rates = [rate for what, _, _, _, rate, _ in found["events"] if what in ("batch 1", "batch 2")]
    assert rates == pytest.approx([0.05, 0.05, 0.045, 0.009, 0.0081, 0.0081])


def test_going_back_to_a_checkpoint_takes_a_new_rate_on_request(launch, tmp_path):
    edited = EACH_EPOCH | {"rate": 0.01}
    assert launch(tmp_path, EACH_EPOCH, {}, ("on_train_batch_start", 13)) is None
    (error,) = launch(tmp_path, edited, {}, ckpt_path=FIRST)
    assert "was 0.05 and is now 0.01" in str(error)
    (found,) = launch(tmp_path, edited, {"changed": "apply"}, ckpt_path=FIRST)
    rates = [rate for what, _, _, _, rate, _ in found["events"] if what in ("batch 1", "batch 2")]
    assert rates == pytest.approx([0.05, 0.05, 0.009, 0.009, 0.0081, 0.0081])


def test_a_checkpoint_from_elsewhere_starts_a_job_and_is_never_ignored(launch, tmp_path):
    case, folder = {"schedule": "plateau"}, tmp_path / "killed"
    launch(
        tmp_path, case | {"save": {"dirpath": "saved", "save_top_k": -1, "every_n_train_steps": 2}}
    )
    first, second = (tmp_path / "saved" / f"epoch=0-step={step}.ckpt" for step in (2, 4))
    expected = launch(tmp_path / "plain", case, ckpt_path=first)
    for death in [("on_train_batch_start", 2), ("on_train_batch_start", 5)]:
        assert launch(folder, case, {}, death, ckpt_path=first) is None
    (error,) = launch(folder, case, {}, ckpt_path=second)
    assert "go_back=True" in str(error)
    assert_same(launch(folder, case, {}, ckpt_path=first), expected)


def test_a_lost_node_goes_on_from_the_snapshot(launch, server, other_node, tmp_path):
    case, options = (
        USUAL | {"data": "workers"},
        {"snapshot": "job.safetensors", "snapshot_every": 1},
    )
    expected = launch(tmp_path / "plain", case)
    assert launch(tmp_path / "killed", case, options, ("on_train_batch_start", 9)) is None
    (tmp_path / "killed" / "done.txt").unlink()
    there = launcher(server, other_node)
    assert there(tmp_path / "killed", case, options, ("on_after_backward", 1)) is None
    assert_same(there(tmp_path / "killed", case, options), expected)
    assert "on_validation_end 3" not in (tmp_path / "killed" / "done.txt").read_text()


def test_another_batch_size_inside_an_epoch_is_refused_and_the_job_stays(launch, tmp_path):
    expected = launch(tmp_path / "plain", {})
    assert launch(tmp_path / "killed", {}, {}, ("on_train_batch_start", 3)) is None
    (error,) = launch(tmp_path / "killed", {"data": "small"}, {})
    assert "length was 5 and is now 10" in str(error)
    launch(tmp_path / "killed", {"fast_dev_run": True}, {})
    assert_same(launch(tmp_path / "killed", {}, {}), expected)


def test_from_a_snapshot_of_other_ranks_the_epoch_starts_again(
    launch, server, other_node, tmp_path
):
    options = {"snapshot": "job.safetensors", "snapshot_every": 1}
    assert launch(tmp_path, {}, options, ("on_train_batch_start", 9)) is None
    first, _ = launcher(server, other_node)(tmp_path, {}, options, ranks=2)
    batches = [what for what, epoch, *_ in first["events"] if epoch == 1 and "batch" in what]
    assert batches[:2] == ["batch 0", "batch 1"] == batches[-3:-1]
    assert [what for what, *_ in first["events"]].count("epoch") == 3


def test_one_process_can_tune_fail_fit_again_and_finish(launch, tmp_path):
    (((plain, attached), steps),) = launch(tmp_path, script="in_a_notebook")
    assert (attached, steps) == (plain, 20)


def test_what_cannot_work_is_refused_with_a_remedy(launch, tmp_path):
    (messages,) = launch(tmp_path, script="refusals")
    remedies = ["give a Trainer", "no option 'snapshots'", 'strategy="ddp"', 'strategy="ddp"']
    remedies += ["attached to a job already", "have it take `batch`"]
    remedies += ["give the Trainer a DataLoader", "give it a ckpt_path"]
    for message, remedy in zip(messages, remedies, strict=True):
        assert remedy in message
