"""A script that takes over a spare sees what it would in a new process."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from launches import Launch, eventually

from gpumemd._launcher import plan
from gpumemd._launcher.processes import Processes

USERS_SCRIPT = """
import os
os.environ["SETTING"] = "the script's"
os.environ.setdefault("OMP_NUM_THREADS", "3")
import json, random, sys, threading, time
import gpumemd, numpy, torch
import installed, helper

EDITION = 1
helper.starts += 1
with open(f"/proc/self/comm") as file:
    name = file.read()
facts = {
    "same": [
        sys.argv, sys.orig_argv, sys.path, sys.flags[:], os.getcwd(), __name__, __file__,
        __spec__ and __spec__.name, sys._getframe().f_back is None, name, helper.starts,
        installed.SETTING, installed.RANK, torch.get_num_threads(), torch.cuda.is_initialized(),
        sorted(os.listdir("/proc/self/fd")), [each.name for each in threading.enumerate()],
        open("/proc/self/oom_score_adj").read(), os.getsid(0) == os.getpid(),
    ],
    "editions": [EDITION, helper.EDITION],
    "environment": dict(os.environ),
    "seeds": [random.random(), numpy.random.rand(), torch.rand(2).tolist(), hash("a")],
    "process": os.getpid(),
}
run = gpumemd.resume("job", torch.nn.Linear(2, 2), None)
run.commit()
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
print("out of attempt", attempt)
print("error of attempt", attempt, file=sys.stderr)
with open("partial", "w") as file:
    json.dump(facts, file)
os.rename("partial", f"facts.{attempt}")
if attempt == "0":
    time.sleep(3600)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
        # As if written earlier. A cached .pyc would also hide an edit within one second.
        os.utime(folder / name, (write.clock, write.clock))
        write.clock += 10


write.clock = 1.6e9


@pytest.mark.parametrize(
    "how", [["train.py"], pytest.param(["-m", "train"], marks=pytest.mark.slow)]
)
def test_a_warm_start_is_like_a_cold_one(how, daemon, tmp_path):
    library = "import os\nSETTING, RANK = os.environ.get('SETTING'), os.environ['RANK']\n"
    helper = "starts = 0\nEDITION = 1\n"
    write(
        tmp_path,
        {"train.py": USERS_SCRIPT, "helper.py": helper, "site-packages/installed.py": library},
    )
    path = f"{tmp_path}/site-packages:{os.environ['PYTHONPATH']}"
    with Launch(
        tmp_path,
        "--tee=1",
        "--redirects=2",
        "--log-dir=logs",
        *how,
        "a b",
        "--max",
        PYTHONPATH=path,
        PYTHONUNBUFFERED="",
    ) as launch:
        launch.wait_for((tmp_path / "facts.0").exists)
        launch.wait_for(lambda: "[default0]:out of attempt 0" in launch.output())
        launch.wait_for_spares(1)
        (spare,) = launch.spares()
        cold = json.loads((tmp_path / "facts.0").read_text())
        edits = {"train.py": USERS_SCRIPT, "helper.py": helper}
        write(tmp_path, {name: text.replace("N = 1", "N = 2") for name, text in edits.items()})
        os.kill(cold["process"], signal.SIGKILL)
        launch.end(0)
    warm = json.loads((tmp_path / "facts.1").read_text())
    assert launch.lines("restart 1")[0].endswith("; warm")
    assert warm["process"] == spare
    assert warm["same"] == cold["same"]
    assert "the script's" in warm["same"]
    assert warm["same"][0][1:] == ["a b", "--max"]
    assert (cold["editions"], warm["editions"]) == ([1, 1], [2, 2])
    assert all(ours != theirs for ours, theirs in zip(warm["seeds"], cold["seeds"], strict=True))
    changed = plan.difference(cold["environment"], warm["environment"]).keys() - {"MASTER_PORT"}
    assert changed == {"TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", plan.FOLDER}
    assert warm["environment"]["PYTHONPATH"] == path
    assert warm["environment"]["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
    for attempt in 0, 1:
        (logs,) = tmp_path.glob(f"logs/*/attempt_{attempt}/0")
        assert (logs / "stdout.log").read_text() == f"out of attempt {attempt}\n"
        assert (logs / "stderr.log").read_text().endswith(f"error of attempt {attempt}\n")
        assert f"[default0]:out of attempt {attempt}" in launch.output()
    assert "error of attempt" not in launch.output()


# The cases below use the launcher's processes without torchrun, and tell the hook what
# gpumemd.resume would. That saves the seconds that importing PyTorch takes in each.
ENDING = """
if hook := __import__("sys").modules.get("_gpumemd_launcher.spare"):
    hook.observer.note_resume()
    hook.observer.note_commit()
print(repr(seen))
"""
READS = {"lib": "import os\nVALUE = os.environ.get('SETTING')"}
USES_LIB = "import lib\nseen = lib.VALUE"
FROM_FILE = "import os\nos.environ.update(line.split() for line in open('settings'))\n" + USES_LIB


def case(name, start, script, libraries, files=None, edits=None, variables=None):
    return pytest.param(
        start, script, libraries, files or {}, edits or {}, variables or {}, id=name
    )


CASES = [
    case(
        "a variable is set before the import, and again after it",
        "warm",
        "import os\nwas = os.getenv('SETTING')\nos.environ['SETTING'] = 'a'\nimport lib\n"
        "os.environ['SETTING'] = 'b'\nseen = was, lib.VALUE, os.environ['SETTING']",
        READS,
    ),
    case(
        "a variable is set after the import",
        "warm",
        "import os, lib\nos.environ['SETTING'] = 'a'\nseen = lib.VALUE",
        READS,
    ),
    case(
        "the script sets another value",
        "cold, since the script sets SETTING otherwise",
        *(FROM_FILE, READS, {"settings": "SETTING a"}, {"settings": "SETTING b"}),
    ),
    case(
        "the script sets no value any more",
        "cold, since the script no longer sets SETTING",
        *(FROM_FILE, READS, {"settings": "SETTING a"}, {"settings": ""}),
    ),
    case(
        "the script sets another value that no library reads",
        "warm",
        *(FROM_FILE, READS, {"settings": "OTHER a"}, {"settings": "OTHER b"}),
    ),
    case(
        "an edit moves the variable above the import",
        "cold, since .*train.py has been edited among its imports",
        "import os, lib\nos.environ['SETTING'] = 'a'\nseen = lib.VALUE",
        READS,
        edits={"train.py": "import os\nos.environ['SETTING'] = 'a'\n" + USES_LIB + ENDING},
    ),
    case(
        "the library overwrites the script's variable",
        "warm, but lib is not preloaded, since it sets SETTING",
        "import os\nos.environ['SETTING'] = 'a'\nimport lib\nseen = os.environ['SETTING']",
        {"lib": "import os\nos.environ['SETTING'] = 'b'"},
    ),
    case(
        "the library reads the port",
        "warm, but lib is not preloaded, since it reads MASTER_PORT",
        *(USES_LIB, {"lib": "import os\nVALUE = os.environ['MASTER_PORT']"}),
    ),
    case(
        "the library goes through all variables",
        "warm",
        *(USES_LIB, {"lib": "import os\nVALUE = len(dict(os.environ)), len(os.environ.copy())"}),
    ),
    case(
        "the library has read a rank that changes",
        "cold, since RANK has changed",
        *(USES_LIB, {"lib": "import os\nVALUE = os.getenv('RANK')"}),
        variables={"RANK": "5"},
    ),
    case(
        "the library draws from the script's seed",
        "warm, but lib is not preloaded, since it changes Python's random generator",
        "import random\nrandom.seed(1)\nimport lib\nseen = lib.VALUE, random.random()",
        {"lib": "import random\nVALUE = random.random()"},
    ),
    case(
        "the library draws before the script seeds",
        "warm",
        "import random, lib\nrandom.seed(1)\nseen = random.random()",
        {"lib": "import random\nrandom.random()"},
    ),
    case(
        "the library draws from NumPy",
        "warm, but lib is not preloaded, since it changes NumPy's random generator",
        "import numpy\nnumpy.random.seed(1)\n" + USES_LIB,
        {"lib": "import numpy\nVALUE = numpy.random.rand()"},
    ),
    case(
        "the library sets up logging",
        "warm, but lib is not preloaded, since it changes the root logger",
        "import logging\nlogging.basicConfig(level=10)\nimport lib\nseen = logging.root.level",
        {"lib": "import logging\nlogging.basicConfig(level=30)"},
    ),
    case(
        "the library logs to a stream that the script has replaced",
        "warm, but lib is not preloaded, since it keeps sys.stderr",
        "import io, sys\nsys.stderr = io.StringIO()\nimport other, lib\n"
        "lib.log.error('hello')\nseen = sys.stderr.getvalue()",
        {
            "other": "",
            "lib": "import logging\nlog = logging.getLogger('lib')\n"
            "log.addHandler(logging.StreamHandler())",
        },
    ),
    case(
        "the library imports the script's plugin",
        "warm, but lib is not preloaded, since it imports .*plugin.py, which is the script's own",
        *(USES_LIB, {"lib": "from plugin import VALUE"}, {"plugin.py": "VALUE = 1"}),
        edits={"plugin.py": "VALUE = 2"},
    ),
    case(
        "the script hides a module from the library",
        "warm, but lib is not preloaded, since it imports another optional",
        "import sys\nsys.modules['optional'] = None\n" + USES_LIB,
        {"lib": "try:\n import optional as VALUE\nexcept ImportError:\n VALUE = 0", "optional": ""},
    ),
    case(
        "the script patches what the library takes up",
        "warm, but lib is not preloaded, since it takes up the script's own mine",
        "import base\ndef mine(): return 2\nbase.f = mine\nimport lib\nseen = lib.f()",
        {"base": "def f(): return 1", "lib": "from base import f"},
    ),
    case(
        "the script has a copy of a library on its own path",
        "warm",
        "import sys\nsys.path.insert(0, sys.path[0] + '/vendor')\n" + USES_LIB + ", sys.path",
        *({"lib": "VALUE = 1"}, {"vendor/lib.py": "VALUE = 2"}, {"vendor/lib.py": "VALUE = 3"}),
    ),
    case(
        "a new file hides the library",
        "cold, since lib is now .*/lib.py",
        *(USES_LIB, {"lib": "VALUE = 1"}),
        edits={"lib.py": "VALUE = 2"},
    ),
    case(
        "the library is upgraded",
        "cold, since .*/lib.py has changed",
        *(USES_LIB, {"lib": "VALUE = 1"}),
        edits={"site-packages/lib.py": "VALUE = 2"},
    ),
    case(
        "the library needs something that the script makes first",
        "warm, but lib is not preloaded, since its import has raised",
        *("import builtins\nbuiltins.made = 1\n" + USES_LIB, {"lib": "VALUE = made"}),
    ),
    case(
        "the library prints, starts a thread, opens a file and extends the path",
        "warm",
        "import sys, lib\nseen = lib.thread.is_alive(), lib.file.read(6), sys.path[-1], lib.argv",
        {
            "lib": "import sys, threading, time\nprint('hello', file=sys.stderr)\n"
            "thread = threading.Thread(target=time.sleep, args=[999], daemon=True)\n"
            "thread.start()\nfile = open(__file__)\nsys.path.append('/x')\nargv = list(sys.argv)"
        },
    ),
    case(
        "the script chooses its cores before the import",
        "warm",
        "import os\nall = os.sched_getaffinity(0)\nos.sched_setaffinity(0, [min(all)])\n"
        "import lib\nseen = all, lib.VALUE",
        {"lib": "import os\nVALUE = os.sched_getaffinity(0)"},
    ),
    case(
        "there is a sitecustomize already",
        "warm",
        "import sys, lib\nseen = sys.modules['sitecustomize'].VALUE",
        {"lib": "", "sitecustomize": "VALUE = 1"},
    ),
    case(
        "the script starts children",
        "warm",
        "import multiprocessing, os, subprocess, sys, lib\n"
        "if __name__ != '__main__': sys.exit(7)\n"
        "child = multiprocessing.get_context('spawn').Process()\nchild.start()\nchild.join()\n"
        "code = 'import sys; print([m for m in sys.modules if \"gpumemd\" in m])'\n"
        "seen = child.exitcode, subprocess.check_output([sys.executable, '-c', code])",
        {"lib": ""},
    ),
]


class Rank:
    """One rank's attempts."""

    def __init__(self, folder, processes, command):
        self._folder, self.processes = folder, processes
        self._command = [sys.executable, "-u", *command]
        self.environment = os.environ | {
            "PYTHONPATH": str(folder / "site-packages"),
            **{"RANK": "0", "MASTER_PORT": "1", plan.FOLDER: str(folder)},
        }

    def attempt(self):
        """What the script has printed, and how it has started."""
        with open(self._folder / "out", "w") as out, open(self._folder / "err", "w") as err:
            process, why_cold = self.processes.start_rank(
                0, self._command, self.environment, out, err
            )
        assert process.wait(60) == 0, (self._folder / "err").read_text()
        self.processes.end_ranks()
        told = self._folder / f"start.{self.environment['RANK']}"
        return (self._folder / "out").read_text(), why_cold or told.read_text()

    def wait_for_spare(self):
        self.processes.keep_spares()
        process = self.processes._spares[0].process

        def waits():
            assert process.poll() is None
            with open(f"/proc/{process.pid}/comm") as file:
                return file.read() == "gpumemd-spare\n"

        eventually(waits)
        return process

    def plain(self):
        return subprocess.check_output(self._command, env=self.environment, text=True)


@pytest.fixture
def processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Processes("", is_python=True)
    yield made
    made.close()


@pytest.mark.parametrize(("start", "script", "libraries", "files", "edits", "variables"), CASES)
def test_a_spare_gives_what_plain_python_does(
    start, script, libraries, files, edits, variables, processes, tmp_path
):
    installed = {f"site-packages/{name}.py": text for name, text in libraries.items()}
    write(tmp_path, {"train.py": script + ENDING, **installed, **files})
    rank = Rank(tmp_path, processes, ["train.py"])
    assert rank.attempt()[0] == rank.plain()
    rank.wait_for_spare()
    write(tmp_path, edits)
    rank.environment = rank.environment | {"MASTER_PORT": "2"} | variables
    printed, how = rank.attempt()
    assert printed == rank.plain()
    assert re.match(start + "$" * (start == "warm"), how), how
    if start.startswith("cold"):  # That start has learnt anew.
        rank.wait_for_spare()
        assert rank.attempt() == (printed, "warm")


def test_a_library_is_imported_before_the_restart_and_the_scripts_package_after(
    processes, tmp_path
):
    notes = "open('imports', 'a').write(__name__ + ' ')\n"
    files = {
        "lib.py": notes,
        "own/__init__.py": notes,
        "own/train.py": "import lib\nseen = 0" + ENDING,
    }
    write(tmp_path / "site-packages", files)
    rank = Rank(tmp_path, processes, ["-m", "own.train"])
    rank.attempt()
    rank.wait_for_spare()
    assert (tmp_path / "imports").read_text() == "own lib lib "
    assert rank.attempt()[1] == "warm"
    assert (tmp_path / "imports").read_text() == "own lib lib own "


def test_a_spare_that_dies_is_replaced_or_done_without(processes, tmp_path):
    write(tmp_path, {"train.py": "seen = 1" + ENDING})
    rank = Rank(tmp_path, processes, ["train.py"])
    rank.attempt()
    for _ in range(2):
        spare = rank.wait_for_spare()
        spare.kill()
        spare.wait()
    assert rank.attempt() == ("1\n", "the spare has died")


def test_a_spare_computes_the_hashes_that_the_rank_has_needed(processes, tmp_path):
    cache = "import functools\n@functools.cache\ndef triton_key(): open('hashes', 'a').write('x')"
    script = "from triton.runtime import cache\nseen = cache.triton_key()" + ENDING
    files = {"__init__.py": "", "runtime/__init__.py": "", "runtime/cache.py": cache}
    write(tmp_path / "site-packages/triton", files)
    write(tmp_path, {"train.py": script})
    rank = Rank(tmp_path, processes, ["train.py"])
    rank.attempt()
    rank.wait_for_spare()
    assert (tmp_path / "hashes").read_text() == "xx"
    assert rank.attempt()[1] == "warm"
    assert (tmp_path / "hashes").read_text() == "xx"


@pytest.mark.slow
@pytest.mark.parametrize(("module", "function"), plan.HASHES.values())
def test_the_real_libraries_keep_those_hashes(module, function):
    compute = getattr(pytest.importorskip(module), function)
    assert compute() is compute()


ORPHANS = """
import ctypes, os, sys
from gpumemd._launcher.processes import Processes

ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # It inherits orphans, as a container's first process does.
processes = Processes("", is_python=False)
rank = (
    "import os, time\\nready, done = os.pipe()\\n"
    "if child := os.fork(): os.read(ready, 1); print(child)\\n"
    "else: slow_to_free = b'x' * (1 << 28); os.write(done, b'x'); time.sleep(600)"
)
with open("child", "w") as file:
    process, _ = processes.start_rank(0, [sys.executable, "-c", rank], dict(os.environ), file, None)
process.wait()
child = f"/proc/{int(open('child').read())}"
print(os.path.exists(child))
processes.end_ranks()
print(os.path.exists(child))
processes.close()
"""


def test_an_attempt_is_over_only_when_the_ranks_children_have_gone(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", ORPHANS], cwd=tmp_path, text=True)
    assert printed.split() == ["True", "False"]


@pytest.mark.gpu
def test_a_library_that_takes_gpu_memory_is_not_preloaded(processes, tmp_path):
    library = (
        "import ctypes\ndriver = ctypes.CDLL('libcuda.so.1')\ndriver.cuInit(0)\n"
        "VALUE = driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)"
    )
    write(tmp_path, {"train.py": USES_LIB + ENDING, "site-packages/lib.py": library})
    rank = Rank(tmp_path, processes, ["train.py"])
    rank.attempt()
    rank.wait_for_spare()
    assert rank.attempt() == ("0\n", "warm, but lib is not preloaded, since it takes GPU memory")
