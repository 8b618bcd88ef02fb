"""Builds Berth and proves it on this machine's GPUs, with no network. `make gpu-check` runs this.

The run ends within ten minutes, unless the build alone takes longer. In the environment, PATIENCE
gives each stage that many seconds instead, LOGS names the folder for logs, CMAKE_FLAGS go to the
build, and BENCH_FLAGS to bench/gpu.py.
"""

import argparse
import contextlib
import ctypes
import importlib.metadata
import importlib.util
import math
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from stages import Command, Job, Outcome, Part, Run, Stage, Verdict

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
STAND_IN_PATIENCE = 1800  # an interpreter on a few cores
TINY_SHAPE = "bench/shapes/tiny-qwen3-moe"
STAND_INS = "tests/gpu/driver"  # in a build
PACKAGES = ["pytest", "pycparser", "torch", "transformers", "prometheus_client"]

NOT_A_GPU = "A rehearsal on the stand-in driver: it proves the scripts, and no figure is a GPU's."
# Any other skip means that something is missing from this machine or this build.
EXPECTED_SKIPS = r"two GPUs|each has a GPU"

MULTIPROCESSORS, MAJOR, MINOR, SHARED_BYTES = 16, 75, 76, 97  # of CUdevice_attribute


# ---- The machine


def extend(variable: str, *folders: Path | str, first: bool = False) -> None:
    present = [each for each in os.environ.get(variable, "").split(":") if each]
    added = [str(folder) for folder in folders]
    os.environ[variable] = ":".join(added + present if first else present + added)


def nccl_version() -> str:
    """Takes PyTorch's NCCL if the system has none."""
    for folder in ["", *(f"{each}/nvidia/nccl/lib/" for each in sys.path)]:
        with contextlib.suppress(OSError):
            version = ctypes.c_int()
            ctypes.CDLL(f"{folder}libnccl.so.2").ncclGetVersion(ctypes.byref(version))
            if folder:
                extend("LD_LIBRARY_PATH", folder)
            return f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
    return "missing"


def tool_version(*command: str, pattern: str = r"\d+(\.\d+)+") -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
        if found := re.search(pattern, said):
            return found[0]
    return "missing"


def package_version(name: str) -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return "missing"


def describe_software() -> str:
    tools = ["nvcc", "gcc", "cmake", "mpirun", "compute-sanitizer"]
    found = [f"{tool} {tool_version(tool, '--version')}" for tool in tools]
    found += [f"NCCL {nccl_version()}", f"Python {platform.python_version()}"]
    found += [f"{name} {package_version(name)}" for name in ("torch", "transformers")]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    host = f"{len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, Linux {platform.release()}"
    return f"{', '.join(found)}; {host}"


def describe_gpus() -> str:
    """Exits if there is none, before anything is built."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"gpu-check needs a GPU and NVIDIA's driver: {error}")
    if hasattr(driver, "fake_get_counts"):
        sys.exit("gpu-check needs a GPU, but libcuda.so.1 is the stand-in; say STAND_IN=1 for that")
    if result := driver.cuInit(0):
        sys.exit(f"gpu-check needs a GPU, but the driver has none: cuInit gave error {result}")
    release = tool_version("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return describe_driver(driver, release)


def describe_stand_in(build: Path) -> str:
    os.environ["FAKE_GPUS"] = "1"  # which it reads as it is loaded
    driver = ctypes.CDLL(str(build / STAND_INS / "cuda" / "libcuda.so.1"))
    del os.environ["FAKE_GPUS"]
    driver.cuInit(0)
    return describe_driver(driver, "none")


def describe_driver(driver: ctypes.CDLL, release: str) -> str:
    def number(call: str, *arguments: int) -> int:
        value = ctypes.c_size_t()  # on a little-endian host this takes an int too
        getattr(driver, call)(ctypes.byref(value), *arguments)
        return value.value

    name, cuda = ctypes.create_string_buffer(128), number("cuDriverGetVersion")
    driver.cuDeviceGetName(name, len(name), 0)
    processors, major, minor, shared = (
        number("cuDeviceGetAttribute", which, 0)
        for which in (MULTIPROCESSORS, MAJOR, MINOR, SHARED_BYTES)
    )
    return (
        f"GPU 0 of {number('cuDeviceGetCount')} is {name.value.decode()}: sm_{major}{minor}, "
        f"{processors} multiprocessors, {shared // 1024} KiB a block, "
        f"{number('cuDeviceTotalMem_v2', 0) / 2**30:.1f} GiB; "
        f"driver {release}, for CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    )


def set_environment(build: Path, stand_in: bool) -> None:
    os.environ |= {"BERTH_BUILD": str(build), "PYTHONUNBUFFERED": "1", "COLUMNS": "160"}
    os.environ["BERTH_REAL_GPU"] = "" if stand_in else "1"
    extend("PATH", "/usr/local/cuda/bin")
    gathered = ROOT / ".libraries"
    compiled = gathered if (gathered / "xgrammar").is_dir() else ROOT / "build"
    os.environ.setdefault("BERTH_XGRAMMAR", str(compiled / "xgrammar"))
    if gathered.is_dir():
        extend("PKG_CONFIG_PATH", gathered / "lib" / "pkgconfig", first=True)
        extend("LD_LIBRARY_PATH", gathered / "lib", first=True)
        extend("PATH", gathered / "bin")
        extend("PYTHONPATH", gathered / "python")


# ---- The parts


class Parts:
    def __init__(self, build: Path, stand_in: bool) -> None:
        self.build, self.stand_in = build, stand_in
        self.conformance = build / "tests" / "gpu" / "operations" / "gpu_operations"
        self.bench_flags = shlex.split(os.environ.get("BENCH_FLAGS", ""))

    def on_gpu(self, name: str, *command: str | Path, **variables: str) -> Job:
        if self.stand_in:
            fakes = self.build / STAND_INS
            path = [fakes / "cuda", fakes / "nccl", os.environ.get("LD_LIBRARY_PATH", "")]
            joined = ":".join(str(each) for each in path if each)
            variables = {"LD_LIBRARY_PATH": joined, "FAKE_GPUS": "1"} | variables
        return Job(name, command, variables)

    def compile(self) -> list[Job]:
        folder, flags = shlex.quote(str(self.build)), os.environ.get("CMAKE_FLAGS", "")
        targets = "gpu_checks" + " fake_cuda fake_nccl fake_trainer_nccl" * self.stand_in
        script = (
            f"cmake -S . -B {folder} -DBERTH_TESTS=ON {flags} && "
            f"cmake --build {folder} --parallel {len(os.sched_getaffinity(0))} --target {targets}"
        )
        return [Job("build", ["sh", "-c", script])]

    def packages(self) -> list[Job]:
        """Their first import is slow, and can be had while the compiler works."""
        script = f"import {', '.join(PACKAGES)}; transformers.Qwen3MoeForCausalLM"
        return [Job("packages", [sys.executable, "-c", script])]

    def berth(self, command: str, *flags: str) -> Command:
        engine = ["--load-format=dummy", "--device=cuda", "--max-num-batched-tokens=64"]
        return [self.build / "berth", command, TINY_SHAPE, *engine, *flags]

    def start(self) -> list[Job]:
        sizes = ["--only=decode", "--batches=2", "--decode=2", "--repeats=1"]
        return [self.on_gpu("start", *self.berth("bench", *sizes))]

    def operation_names(self) -> list[str]:
        job = self.on_gpu("list", self.conformance)
        variables = {**os.environ, **job.environment}
        return subprocess.check_output(job.command, env=variables, text=True, timeout=20).split()

    def operations(self) -> list[Job]:
        sizes = [] if self.stand_in else ["--large"]
        return [
            self.on_gpu(each, self.conformance, each, *sizes) for each in self.operation_names()
        ]

    def nccl(self) -> list[Job]:
        ring = self.build / "tests" / "gpu" / "runtime" / "gpu_network"
        return [self.on_gpu("nccl", ring, NCCL_DEBUG=os.environ.get("NCCL_DEBUG", "WARN"))]

    def bench(self, name: str, *flags: str, script: str = "bench/gpu.py") -> list[Job]:
        path = ":".join(filter(None, ["tests/python", os.environ.get("PYTHONPATH")]))
        return [self.on_gpu(name, sys.executable, script, *flags, PYTHONPATH=path)]

    def kernels(self) -> list[Job]:
        return self.bench("kernels", *self.bench_flags, "--only=kernels")

    def benchmark(self) -> list[Job]:
        rest = "--only=decode,prefill,deep,tail,lifecycle,quantized,drafts,transformers"
        return self.bench("benchmark", rest, *self.bench_flags)

    def sync(self) -> list[Job]:
        return self.bench("sync", *["--stand-in"] * self.stand_in, script="bench/gpu_sync.py")

    def judge_sync(self, lines: list[str]) -> Verdict:
        skips = [" ".join(line.split()[1:]) for line in lines if line.startswith("SKIPPED")]
        return Verdict(Outcome.INCOMPLETE if skips else Outcome.PASSED, "; ".join(skips))

    def tests(self, name: str, files: Sequence[str], choice: str, needs: Sequence[str]) -> Part:
        """Processes take turns on a GPU, and these wait for it often. So they get few workers."""
        command = [sys.executable, "-m", "pytest", "-vv", "--tb=short", "--show-capture=stderr"]
        command += ["-rfEs", "--durations=5", "-p", "no:cacheprovider", "-k", choice]
        if importlib.util.find_spec("xdist") and not self.stand_in:
            command += ["--numprocesses=2"]
        command += [f"tests/python/gpu/test_gpu_{each}.py" for each in files]
        return Part(name, lambda: [Job(name, command)], needs, judge=self.judge_tests)

    def judge_tests(self, lines: list[str]) -> Verdict:
        """pytest exits with 0 even if it skipped everything."""
        totals = [line for line in lines if re.match(r"=+ .* in [\d.]+s", line)]
        tally = re.findall(r"\d+ (?:passed|skipped)", "".join(totals[-1:]))
        skips = [line.partition(": ")[2] for line in lines if line.startswith("SKIPPED [")]
        unexpected = sorted({reason for reason in skips if not re.search(EXPECTED_SKIPS, reason)})
        whole = tally and tally[0].endswith("passed") and not unexpected
        remark = "; ".join([", ".join(tally), *unexpected])
        return Verdict(Outcome.PASSED if whole else Outcome.INCOMPLETE, remark)

    def sanitized(self, tools: Sequence[str], programs: Mapping[str, Command]) -> list[Job]:
        """The sanitizer can't attach to the stand-in. There --version has it parse each command
        line and do no more, and the programs run bare, under the interpreter's own checks."""
        jobs = []
        if self.stand_in:
            jobs = [self.on_gpu(f"bare {each}", *command) for each, command in programs.items()]
        if self.stand_in and not shutil.which("compute-sanitizer"):
            return jobs
        for tool in tools:
            words = ["compute-sanitizer", *["--version"] * self.stand_in, "--tool", tool]
            words += ["--print-limit", "5", "--error-exitcode", "1"]
            jobs += [
                Job(f"{tool} {each}", [*words, *command]) for each, command in programs.items()
            ]
        return jobs

    def judge_sanitized(self, lines: list[str]) -> Verdict:
        if not self.stand_in:
            return Verdict(Outcome.PASSED)
        if not shutil.which("compute-sanitizer"):
            return Verdict(
                Outcome.INCOMPLETE, "run bare, and no compute-sanitizer read its options"
            )
        return Verdict(Outcome.PASSED, "run bare; compute-sanitizer only read its options")

    def sanitizer(self) -> list[Job]:
        programs = {each: [str(self.conformance), each] for each in self.operation_names()}
        return self.sanitized(["memcheck", "racecheck"], programs)

    def drill(self) -> list[Job]:
        return self.sanitized(["memcheck"], {"drill": self.berth("check")})

    def stages(self) -> list[Stage]:
        """The short and telling ones come first. There are seven logs, and the summary."""
        built, started = ["build"], ["build", "start"]
        tested, long = [*started, "packages"], "walk or drill"
        preparing = [Part("build", self.compile), Part("packages", self.packages)]
        quick = [
            Part(each.__name__, each, built) for each in (self.start, self.nccl, self.operations)
        ]
        files = ["families", "lifecycle", "ranks"]
        tests = [self.tests(each, [each], f"not ({long})", tested) for each in files]
        walks = self.tests("walks", files[1:], long, [*tested, "lifecycle"])
        # These two are most wanted when something has failed, so they need only the build.
        drill = Part("drill", self.drill, built, judge=self.judge_sanitized)
        sanitizer = Part("sanitizer", self.sanitizer, built, judge=self.judge_sanitized)
        benchmark = Part("benchmark", self.benchmark, [*started, "operations"], echoes=True)
        sync = Part("sync", self.sync, tested, echoes=True, judge=self.judge_sync)
        return [
            Stage("build.log", math.inf, preparing),
            Stage("operations.log", 90, quick, width=16),
            Stage("kernels.log", 60, [Part("kernels", self.kernels, started, echoes=True)]),
            Stage("tests.log", 120, tests),
            Stage("walks.log", 90, [walks]),
            Stage("sanitizer.log", 40, [drill]),
            # The sanitizer attaches to a program through one of ten ports, so fewer run at once.
            Stage("sanitizer.log", 70, [sanitizer], width=8),
            Stage("benchmark.log", 60, [sync]),
            Stage("benchmark.log", 200, [benchmark]),
        ]


def chosen_stages(stages: list[Stage], names: set[str]) -> list[Stage]:
    kept = [each._replace(parts=[p for p in each.parts if p.name in names]) for each in stages]
    return [stage for stage in kept if stage.parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="to run (default: all)")
    parser.add_argument("--stand-in", action="store_true", help="rehearse, without a GPU")
    parser.add_argument("--built", type=Path, help="a build with the tests, to use as it is")
    asked = parser.parse_args()
    build = (asked.built or ROOT / "build" / "gpu-check").resolve()
    logs = Path(os.environ.get("LOGS") or build / "logs").resolve()
    os.chdir(ROOT)
    set_environment(build, asked.stand_in)
    stages = Parts(build, asked.stand_in).stages()
    known = [part.name for stage in stages for part in stage.parts]
    if unknown := set(asked.parts) - set(known):
        parser.error(f"{min(unknown)} is not one of: {' '.join(known)}")
    names = {"build", *(asked.parts or known)} - ({"build"} if asked.built else set())
    patience = os.environ.get("PATIENCE") or str(STAND_IN_PATIENCE * asked.stand_in)
    if not patience.isdigit():
        parser.error(f"PATIENCE is {patience!r}, but must be a whole number of seconds")

    machine = NOT_A_GPU if asked.stand_in else describe_gpus()
    run = Run(logs, SECONDS, int(patience))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.stopping.set())
    run.say(machine)
    run.say(describe_software())
    for stage in chosen_stages(stages[:1], names):  # all else waits for it, so it has no limit
        run.run_stage(stage, stage.seconds)
    if "build" in run.unproved():
        run.say("The build needs nvcc, and Berth's libraries or tools/gather-libraries' copy.")
        sys.exit(1)
    if asked.stand_in:
        run.say(describe_stand_in(build))
    run.run_stages(chosen_stages(stages[1:], names))
    run.say("\n".join(["", machine, *run.verdict_lines, f"The logs are in {logs}."]))
    if unproved := run.unproved():
        again = f"PARTS='{' '.join(unproved)}'" + " STAND_IN=1" * asked.stand_in
        run.say(f"To run what did not pass: make gpu-check {again}")
    sys.exit(bool(unproved))


if __name__ == "__main__":
    main()
