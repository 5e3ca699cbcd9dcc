"""gpumemctl bench."""

import json
import os
import shutil
import subprocess

import pytest


def bench(arguments, launcher=()):
    command = [*launcher, "gpumemctl", "bench", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def rows_of(finished):
    assert finished.returncode == 0, finished.stderr
    return [line.split() for line in finished.stdout.splitlines() if not line.startswith("#")]


def test_prints_the_columns_of_nccl_tests_for_each_kind_of_buffer(daemon):
    finished = bench("--host -g 3 -b 8 -e 8K -f 32 -n 2 -w 1")
    rows = rows_of(finished)
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 4), "float", "sum", "-1"] for size in (8, 256, 8192)
    ] * 3
    assert all(len(row) == 13 and row[8] == row[12] == "0" for row in rows)
    for kind in ("plain", "registered", "symmetric"):
        assert f"# {kind} buffers" in finished.stdout
    assert "# Speed against plain buffers" in finished.stdout


@pytest.mark.parametrize(
    ("collective", "more", "bus_factor"),
    [
        ("all_reduce", "-d bfloat16", 4 / 3),
        ("all_reduce", "-d int8 -o max", 4 / 3),
        ("reduce_scatter", "-d half", 2 / 3),
        ("all_gather", "-d double", 2 / 3),
        ("alltoall", "-d int64", 2 / 3),
        ("broadcast", "-r 2", 1),
    ],
)
def test_checks_each_collective_and_works_out_its_bandwidths(collective, more, bus_factor):
    finished = bench(
        f"--host -g 3 -e 24000 --buffers plain --json --collective {collective} {more}"
    )
    assert finished.returncode == 0, finished.stderr
    (row,) = json.loads(finished.stdout)["buffers"]["plain"]["rows"]
    timings = [timing for timing in (row["out_of_place"], row["in_place"]) if timing]
    assert timings
    for timing in timings:
        assert timing["wrong"] == 0
        assert timing["algbw"] == pytest.approx(24000 / timing["microseconds"] / 1e3)
        assert timing["busbw"] == pytest.approx(timing["algbw"] * bus_factor)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--host -b 2M -e 1M", "-b is above -e"),
        ("--host -b 1 -e 1G -i 1", "too many sizes"),
        ("--host -b lots", "see --help"),
        ("--host -n 0", "see --help"),
        ("--host --buffers pinned", "see --help"),
        ("--host --buffers plain --collective broadcast -r 2 -e 8", "no rank 2"),
        ("--host", "--buffers plain needs no daemon"),
    ],
)
def test_refuses_what_it_cannot_do(arguments, message, tmp_path):
    finished = bench(f"{arguments} --dir {tmp_path}")
    assert finished.returncode != 0
    assert message in finished.stderr


def test_has_its_own_help():
    assert "--minbytes" in bench("--help").stdout


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_runs_under_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-H", "localhost", "-n", "3"]
    finished = bench("--host --buffers plain -e 1K", mpirun)
    assert len(rows_of(finished)) == 1
    assert "3 ranks" in finished.stdout


@pytest.mark.gpu
def test_runs_on_nccl(daemon):
    shared = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    finished = bench(f"-g {2 if shared else 1} -b 1K -e 16M -f 128 -n 2 -w 1")
    print(finished.stdout)
    assert [(row[8], row[12]) for row in rows_of(finished)] == [("0", "0")] * 9
    assert "NCCL 2." in finished.stdout
    assert not shared or "# Path on rank 0: symmetric" in finished.stdout
