"""What is installed works outside the checkout. `make test-install` adds the Python packages."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support.native import BUILD, COMMAND, ROOT

EXAMPLE = ROOT / "examples" / "rl_step.c"
VERSION = re.search(r"project\(berth VERSION ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[1]
CONSUMER = f"""
cmake_minimum_required(VERSION 3.18)
project(consumer C)
find_package(berth {VERSION} REQUIRED)
add_executable(rl_step {EXAMPLE})
target_link_libraries(rl_step berth::berth)
"""
IDS = [40, 71, 9]
SYSTEM = re.compile(r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")

pytestmark = pytest.mark.unsanitized


def run(*words, cwd=None, **variables):
    ours = "BERTH_LIBRARY", "PYTHONPATH", "LD_LIBRARY_PATH"
    environment = {key: value for key, value in os.environ.items() if key not in ours}
    environment |= {key: str(value) for key, value in variables.items()}
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def assert_exports_the_header(library):
    declared = re.findall(
        r"BERTH_API [^(;#]*?(berth_\w+)\(", (ROOT / "include/berth.h").read_text()
    )
    exported = [
        line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()
    ]
    assert sorted(exported) == sorted(declared)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after the install, so that no path in it can be absolute."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_library_is_versioned_and_exports_only_the_header(prefix):
    (library,) = prefix.rglob(f"libberth.so.{VERSION}")
    assert re.search(r"SONAME +libberth\.so\.0\n", run("objdump", "-p", library))
    assert_exports_the_header(library)


def test_the_command_is_installed_beside_its_mpi_module(prefix):
    command = prefix / "bin" / "berth"
    assert VERSION in run(command, "--version")
    module = "berth-mpi.so"
    assert command.resolve().with_name(module).exists() == (BUILD / module).exists()


@pytest.mark.parametrize("finder", ["pkg-config", "cmake"])
def test_the_c_example_builds_against_it(prefix, finder, model_a, tmp_path):
    (library,) = prefix.rglob("libberth.so")
    if finder == "cmake":
        (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
        run("cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=tmp_path)
        run("ninja", cwd=tmp_path)
    else:
        search = library.parent / "pkgconfig"
        flags = run("pkg-config", "--cflags", "--libs", "berth", PKG_CONFIG_PATH=search)
        run("cc", EXAMPLE, *flags.split(), "-o", "rl_step", cwd=tmp_path)
    printed = run(tmp_path / "rl_step", model_a, LD_LIBRARY_PATH=library.parent)
    before, after = (re.findall(rf"\[{name}\] (\S+)", printed) for name in ("default", "step-1"))
    assert len(before) == 2 and after == before


def built(kind, folder):
    if kind == "wheel":
        run("make", "wheel", f"BUILD={folder}", cwd=ROOT)
        (wheel,) = (folder / "wheel").iterdir()
        assert re.fullmatch(rf"berth_moe-{VERSION}-py3-none-manylinux_2_\d+_\w+\.whl", wheel.name)
        assert "berth_moe.libs/" not in zipfile.ZipFile(wheel).namelist(), "libraries come twice"
        return wheel
    run(sys.executable, "-m", "venv", folder / "builder")
    run(folder / "builder/bin/pip", "install", "build")
    run(folder / "builder/bin/python", "-m", "build", f"--{kind}", "-o", folder / "dist", ROOT)
    (package,) = (folder / "dist").iterdir()
    return package


def assert_is_self_contained(bundle):
    assert_exports_the_header(bundle / "libberth.so")
    for line in run("ldd", bundle / "libberth.so", bundle / "berth").splitlines():
        assert str(bundle) in line or SYSTEM.search(line), line
    assert (bundle / "berth-mpi.so").exists() == (BUILD / "berth-mpi.so").exists()
    # Only a build without CUDA has this refusal.
    builds = COMMAND, bundle / "berth", bundle / "libberth.so"
    assert len({b"this build has no CUDA" in path.read_bytes() for path in builds}) == 1
    if shutil.which("dpkg-query"):
        notices = [path.read_text() for path in (bundle / "licenses").iterdir() if path.is_file()]
        assert len(notices) > len(list((bundle / "libraries").iterdir()))
        cited = set(re.findall(r"common-licenses/LGPL-[\d.]*\d", "".join(notices)))
        assert cited and all((bundle / "licenses" / name).exists() for name in cited)


def manuals_script(folder, after):
    """The first example of docs/python.md, with what it takes for granted."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    return f"ids = {IDS}\n{example.replace('path/or/hub-id', str(folder))}\n{after}"


@pytest.mark.packages
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_package_installs_and_runs_the_manuals_example(kind, model_a, model_b, start, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip() if kind == "git" else None
    source = f"git+{ROOT.as_uri()}@{commit}" if commit else built(kind, tmp_path)
    run(sys.executable, "-m", "venv", tmp_path / "new")
    python, command = (tmp_path / "new/bin" / name for name in ("python", "berth"))
    run(python, "-m", "pip", "install", "--no-compile", source)

    (bundle,) = tmp_path.glob("new/lib/*/site-packages/berth/_bundle")
    assert_is_self_contained(bundle)
    run(command, "check", model_a, "--tensor-parallel-size=2", cwd=tmp_path)
    bare = f"import berth; berth.LLM('{model_a}', max_total_tokens=1024).generate('Hi')"
    assert "torch" not in run(python, "-m", "pip", "list")
    run(python, "-c", bare, cwd=tmp_path)

    # Only now does it see the tests' own torch, which would take minutes to install again.
    (bundle.parents[1] / "trainer.pth").write_text(sysconfig.get_path("purelib"))
    load = f"transformers.AutoModelForCausalLM.from_pretrained('{model_b}')"
    again = "print(sys.modules['berth'].__file__, llm.status().state, llm.digest())\n"
    again += "print([sample.token_ids for sample in outputs[0].outputs])"
    script = f"import sys, transformers\nmodel = {load}\n{manuals_script(model_a, again)}"
    path, state, digest, drawn = run(python, "-c", script, cwd=tmp_path).split(maxsplit=3)
    request = start(model_a).submit(IDS, n=8, max_tokens=64, seed=5, temperature=1.0)
    assert drawn == f"{[sample.tokens for sample in request.results()]}\n"
    assert Path(path).parent == bundle.parent
    assert (state, int(digest)) == ("serving", start(model_b).digest())
