"""Every release's interfaces are still there, and each check notices when one is not."""

import shutil

import interfaces
import pytest
from interfaces import LISTS, ROOT, broken_protos, broken_python, missing

import gpumemd

needs_source = pytest.mark.skipif(not (ROOT / "buf.yaml").exists(), reason="needs the source tree")
needs_buf = pytest.mark.skipif(not shutil.which("buf"), reason="needs buf")


def released(release, name):
    return (release / name).read_text().splitlines()


def edited_copy(folder, into, file, old, new):
    shutil.copytree(ROOT / folder, into / folder)
    path = into / folder / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@needs_source
def test_the_first_release_is_on_record():
    assert (ROOT / "tests/compatibility/releases/0.1.0/python.txt").exists()


@pytest.mark.parametrize("name", LISTS)
def test_nothing_that_was_released_is_gone_or_changed(release, name):
    facts, broken = LISTS[name]
    assert len(released(release, name)) > 100
    assert broken(released(release, name), facts()) == []


@needs_source
def test_the_library_exports_just_what_the_c_headers_declare():
    prototypes = (fact.partition(" (")[0] for fact in interfaces.c_declarations() if " (" in fact)
    declared = [each.split()[-1].lstrip("*") for each in prototypes if "typedef" not in each]
    assert sorted(name for name in declared if name.startswith("gpumemd_")) == (
        interfaces.c_symbols()
    )


@needs_buf
def test_the_protocols_do_not_break(release):
    assert broken_protos(release) == []


@needs_buf
@pytest.mark.parametrize(
    ("folder", "file", "old", "new", "finding"),
    [
        ("proto", "gpumemd/v1/admin_service.proto", "rpc WakePool(", "rpc Rouse(", "WakePool"),
        ("daemon", "ledger/records.proto", "uint64 heir_of = 6", "string heir_of = 6", "heir_of"),
        ("daemon", "store/keeper.proto", "after = 3", "after = 30", "Request"),
    ],
)
def test_a_broken_protocol_is_noticed(release, tmp_path, folder, file, old, new, finding):
    edited_copy(folder, tmp_path, file, old, new)
    (other,) = interfaces.PROTO_MODULES.keys() - {folder}
    shutil.copytree(ROOT / other, tmp_path / other)
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    (found,) = broken_protos(release, tmp_path)
    assert finding in found


def test_a_symbol_that_is_not_exported_is_noticed(release, tmp_path):
    names = released(release, "c-symbols.txt")
    source = "".join(f"void {name}(void) {{}}\n" for name in names if name != "gpumemd_connect")
    interfaces.output("cc", "-shared", "-o", tmp_path / "lib.so", "-xc", "-", input=source)
    assert missing(names, interfaces.c_symbols(tmp_path / "lib.so")) == ["gpumemd_connect"]


def test_a_changed_cxx_signature_is_noticed(release, tmp_path):
    source = "namespace gpumemd { enum DType {}; void DTypeSize(DType) {} void DTypeName(int) {} }"
    interfaces.output("c++", "-shared", "-o", tmp_path / "lib.so", "-xc++", "-", input=source)
    names = [
        name for name in released(release, "cxx-symbols.txt") if name.startswith("gpumemd::DT")
    ]
    assert missing(names, interfaces.cxx_symbols(tmp_path / "lib.so")) == [
        "gpumemd::DTypeName(gpumemd::DType)"
    ]


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("uint64_t segments;", "uint64_t segments; int more;", "gpumemd_allocator_stats has 24"),
        ("double copy_seconds;", "int64_t copy_seconds;", "double copy_seconds"),
        ("int32_t dtype;\n  int32_t rank;", "int32_t rank; int32_t dtype;", "int32_t dtype"),
        ("GPUMEMD_POOL_ADOPT = 4", "GPUMEMD_POOL_ADOPT = 64", "GPUMEMD_POOL_ADOPT = 4"),
        ("pool, uint64_t bytes,", "pool, uint32_t bytes,", "gpumemd_pool_allocate"),
        ("(const char* reason,", "(int reason,", "gpumemd_wait_callback"),
    ],
)
@needs_source
def test_a_changed_c_declaration_is_noticed(tmp_path, old, new, finding):
    edited_copy("client/include", tmp_path, "gpumemd/c/memory.h", old, new)
    present = interfaces.c_declarations(tmp_path / "client/include")
    assert finding in missing(interfaces.c_declarations(), present)[0]


def test_a_renamed_flag_is_noticed(release, tmp_path, monkeypatch):
    program = tmp_path / "gpumemctl"
    program.write_text(f'#!/bin/sh\n"{shutil.which("gpumemctl")}" "$@" | sed s/--undo/--cancel/\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert missing(released(release, "flags.txt"), interfaces.flags()) == ["gpumemctl drain --undo"]


@needs_source
def test_a_changed_python_name_is_noticed(monkeypatch):
    before = interfaces.python_names()
    monkeypatch.delattr(gpumemd.Pool, "wake")
    monkeypatch.setattr(gpumemd.Pool, "sleep", lambda self, timeout=30.0, discard=False: None)
    broken = broken_python(before, interfaces.python_names())
    assert broken == ["gpumemd.Pool.sleep(discard=False, timeout=30.0)", "gpumemd.Pool.wake()"]


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(a, b=1, d=0, *, c=2, e=3, **rest)", True),
        ("(a=0, b=1, c=2, **rest)", True),
        ("(a, b=1, *, c=2)", False),
        ("(a, b=2, *, c=2, **rest)", False),
        ("(a, b, *, c=2, **rest)", False),
        ("(a, *, b=1, c=2, **rest)", False),
        ("(x, b=1, *, c=2, **rest)", False),
        ("(a, d=0, b=1, *, c=2, **rest)", False),
        ("(a, b=1, *, c=2, d, **rest)", False),
        ("(a, b=1, **rest)", False),
    ],
)
def test_a_signature_may_only_grow(new, compatible):
    assert (broken_python(["f(a, b=1, *, c=2, **rest)"], ["f" + new]) == []) == compatible
