"""Checks that C++ includes and Python imports point one way: layers.py [ROOT].

Prints each violation, and exits with 1 if there is any. docs/architecture.md describes the layers.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

WORKER = "client/worker"
PUBLIC = "client/include/gpumemd"
NATIVE_SUFFIXES = {".c", ".cc", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)

# Each layer's folders, and the public headers that it implements. The longest match decides.
HOMES = {
    "platform": ["platform"],
    "proto": ["proto", f"{PUBLIC}/v1"],
    "daemon": ["daemon"],
    "kernels": ["kernels"],
    "memory": [
        "client/memory",
        *(f"{PUBLIC}/{n}.h" for n in ("client", "device", "pool", "tensor")),
    ],
    "worker": [WORKER, PUBLIC],
    "optimizers": [
        *(f"{WORKER}/{name}" for name in ("optimizer", "zero", "sparsity")),
        *(f"{PUBLIC}/{name}.h" for name in ("fused_optimizer", "distributed_fused_adam")),
        *(f"{PUBLIC}/{name}.h" for name in ("loss_scale", "multi_tensor", "sparsity")),
    ],
    "state": [f"{WORKER}/state", f"{PUBLIC}/state_table.h"],
    "checkpoint": [f"{WORKER}/checkpoint", f"{PUBLIC}/snapshot_info.h"],
    "resume": [f"{WORKER}/resume", f"{PUBLIC}/run.h", f"{PUBLIC}/snapshot.h", f"{PUBLIC}/load.h"],
    "C headers": [f"{PUBLIC}/c"],
    "C headers of resume": [f"{PUBLIC}/c/run.h", f"{PUBLIC}/c/snapshot.h"],
    "C ABI": ["client/capi", f"{PUBLIC}/gpumemd.h"],
    "programs": ["client/bench", "client/snapshot"],
}
# What each layer may include, besides itself and whatever these may include in turn.
USES = {
    "platform": [],
    "proto": ["platform"],
    "daemon": ["proto"],
    "kernels": [],
    "memory": ["proto"],
    "worker": ["memory", "kernels"],
    "optimizers": ["worker"],
    "state": ["worker"],
    "checkpoint": ["state"],
    "resume": ["checkpoint", "optimizers"],
    "C headers": [],
    "C headers of resume": ["C headers"],
    "C ABI": ["resume", "C headers of resume"],
    "programs": ["resume"],
}

PACKAGE = "gpumemd"
RESUME = f"{PACKAGE}._resume"
# The parts of the package that may not import RESUME, even through other modules.
WITHOUT_RESUME = [
    f"{PACKAGE}.{name}"
    for name in ("optimizers", "sparsity", "parallel", "_collectives", "clip_grad", "communicator")
]

Graph = dict[str, list[str]]


def paths_from(graph: Graph, start: str) -> dict[str, list[str]]:
    """A shortest path to each node that can be reached from `start`."""
    paths, queue = {start: [start]}, [start]
    for node in queue:
        for other in graph[node]:
            if other not in paths:
                paths[other] = [*paths[node], other]
                queue.append(other)
    return paths


def is_within(name: str, parent: str, separator: str = ".") -> bool:
    return name == parent or name.startswith(parent + separator)


def layer_of(path: str) -> str | None:
    matches = [
        (len(home), layer)
        for layer, homes in HOMES.items()
        for home in homes
        if is_within(path, home, "/")
    ]
    return max(matches)[1] if matches else None


def resolve_include(root: Path, source: Path, name: str) -> str:
    """The header's path from the root, searched for as the compiler does."""
    beside = (source.parent / name).resolve()
    if beside.is_file() and beside.is_relative_to(root):
        return beside.relative_to(root).as_posix()
    return f"client/include/{name}" if name.startswith("gpumemd/") else name


def include_violations(root: Path) -> Iterator[str]:
    tops = sorted({home.split("/")[0] for homes in HOMES.values() for home in homes})
    for source in (file for top in tops for file in sorted((root / top).rglob("*"))):
        if source.suffix not in NATIVE_SUFFIXES:
            continue
        path = source.relative_to(root).as_posix()
        if (layer := layer_of(path)) is None:
            yield f"{path}: it is in no layer; add its folder to scripts/layers.py"
            continue
        allowed = paths_from(USES, layer)
        for name in INCLUDE.findall(source.read_text()):
            used = layer_of(resolve_include(root, source, name))
            if used is not None and used not in allowed:
                yield f"{path}: the layer '{layer}' may not include {name}, which is in '{used}'"


def imported_names(file: Path, module: str) -> Iterator[str]:
    """Every dotted name that it imports, in functions and under TYPE_CHECKING too."""
    package = module.split(".") if file.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(ast.parse(file.read_text(), file)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
                if alias.asname is None:
                    yield alias.name.split(".")[0]  # `import a.b` binds all of `a`.
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*base, node.module, alias.name]))


def import_graph(folder: Path) -> Graph:
    files = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for file in sorted((folder / PACKAGE).rglob("*.py"))
    }
    graph = {}
    for module, file in files.items():
        used = set()
        for name in imported_names(file, module):
            parts = name.split(".")
            prefixes = (".".join(parts[: i + 1]) for i in range(len(parts)))
            if chain := [prefix for prefix in prefixes if prefix in files]:
                # Importing a module runs its packages first, but for those that are running.
                used |= {chain[-1], *(p for p in chain if not is_within(module, p))}
        graph[module] = sorted(used - {module})
    return graph


def import_violations(root: Path) -> Iterator[str]:
    graph = import_graph(root / "client" / "python")
    reported: set[str] = set()
    for module in graph:
        paths = paths_from(graph, module)
        cycle = next((path for last, path in paths.items() if module in graph[last]), None)
        if cycle is not None and module not in reported:
            reported.update(cycle)
            yield f"import cycle: {' -> '.join([*cycle, module])}"
        to_resume = next((path for last, path in paths.items() if is_within(last, RESUME)), None)
        if to_resume is not None and any(is_within(module, part) for part in WITHOUT_RESUME):
            yield f"{module} may not import {RESUME}: {' -> '.join(to_resume)}"


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    if not (root / "client" / "python" / PACKAGE).is_dir():
        sys.exit(f"{root} has no client/python/{PACKAGE}; give the repository's root")
    violations = [*include_violations(root), *import_violations(root)]
    for violation in violations:
        print(violation)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
