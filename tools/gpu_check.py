"""Builds Berth and proves it on this machine's GPUs, with no network. `make gpu-check` runs this.

The run ends within ten minutes, unless the build alone takes longer. In the environment, PATIENCE
gives each stage that many seconds instead, LOGS names the folder for logs, CMAKE_FLAGS go to the
build, and BENCH_FLAGS to bench/gpu.py. DEVICE is cuda or rocm; by default it is rocm only where
AMD's kernel driver is loaded and NVIDIA's is not.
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

# These parts need NVIDIA's tools, or judge by targets that were set for its cards.
ONLY_CUDA = {"kernels", "sanitizer", "sync", "benchmark"}

MULTIPROCESSORS, MAJOR, MINOR, SHARED_BYTES = 16, 75, 76, 97  # of CUdevice_attribute
CHIP_OFFSET = 1160  # of gcnArchName, in hipDeviceProp_t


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


def usual_device() -> str:
    is_amd = Path("/dev/kfd").exists() and not Path("/dev/nvidiactl").exists()
    return "rocm" if is_amd else "cuda"


def open_rocm_library(*names: str) -> ctypes.CDLL:
    """Takes ROCm's own folder, or else PyTorch's, if the loader has none."""
    for folder in ["", "/opt/rocm/lib/", *(f"{each}/torch/lib/" for each in sys.path)]:
        for name in names:
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(folder + name)
                if folder:
                    extend("LD_LIBRARY_PATH", folder)
                return library
    raise OSError(f"{names[0]} was not found")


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


def describe_software(device: str) -> str:
    own = ["nvcc", "compute-sanitizer"] if device == "cuda" else ["clang-19", "ld.lld-19"]
    tools = [*own, "gcc", "cmake", "mpirun"]
    found = [f"{tool} {tool_version(tool, '--version')}" for tool in tools]
    found += [f"NCCL {nccl_version()}"] if device == "cuda" else []
    found += [f"Python {platform.python_version()}"]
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


def describe_amd_gpus() -> str:
    """As describe_gpus."""
    try:
        hip = open_rocm_library("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")
    except OSError as error:
        sys.exit(f"gpu-check needs a GPU and AMD's HIP runtime: {error}")
    if hasattr(hip, "fake_get_counts"):
        sys.exit("gpu-check needs a GPU, but libamdhip64 is the stand-in; say STAND_IN=1 for that")
    if result := hip.hipInit(0):
        sys.exit(f"gpu-check needs a GPU, but HIP has none: hipInit gave error {result}")
    return describe_hip(hip)


def describe_hip(hip: ctypes.CDLL) -> str:
    count, version, card = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(4096)
    hip.hipGetDeviceCount(ctypes.byref(count))
    hip.hipRuntimeGetVersion(ctypes.byref(version))
    hip.hipGetDevicePropertiesR0600(card, 0)
    name, chip = (card.raw[at:].partition(b"\0")[0].decode() for at in (0, CHIP_OFFSET))
    major, minor = divmod(version.value // 10**5, 100)
    return f"GPU 0 of {count.value} is {name}: {chip}; HIP {major}.{minor}"


def describe_stand_in(build: Path, device: str) -> str:
    os.environ["FAKE_GPUS"] = "1"  # which it reads as it is loaded
    driver = ctypes.CDLL(str(build / STAND_INS / "cuda" / "libcuda.so.1"))
    del os.environ["FAKE_GPUS"]
    if device == "rocm":
        return describe_hip(ctypes.CDLL(str(build / STAND_INS / "amdhip64" / "libamdhip64.so.7")))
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


def set_environment(build: Path, stand_in: bool, device: str) -> None:
    os.environ["BERTH_GPU"] = device
    if device == "rocm" and stand_in:
        os.environ["FAKE_CARD"] = "mi300x"
    elif device == "rocm":
        with contextlib.suppress(OSError):  # the part `nccl` will say that it is missing
            open_rocm_library("librccl.so.1", "librccl.so")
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
    def __init__(self, build: Path, stand_in: bool, device: str = "cuda") -> None:
        self.build, self.stand_in, self.device = build, stand_in, device
        program = "gpu_operations" if device == "cuda" else "gpu_operations_rocm"
        self.conformance = build / "tests" / "gpu" / "operations" / program
        self.fakes = ["cuda", "nccl", "trainer_nccl"] if device == "cuda" else ["amdhip64", "rccl"]
        self.bench_flags = shlex.split(os.environ.get("BENCH_FLAGS", ""))

    def on_gpu(self, name: str, *command: str | Path, **variables: str) -> Job:
        if self.stand_in:
            folders = [self.build / STAND_INS / each for each in self.fakes[:2]]
            path = [*folders, os.environ.get("LD_LIBRARY_PATH", "")]
            joined = ":".join(str(each) for each in path if each)
            variables = {"LD_LIBRARY_PATH": joined, "FAKE_GPUS": "1"} | variables
        return Job(name, command, variables)

    def compile(self) -> list[Job]:
        folder, flags = shlex.quote(str(self.build)), os.environ.get("CMAKE_FLAGS", "")
        targets = (
            f"{self.device}_checks"
            + "".join(f" fake_{each}" for each in self.fakes) * self.stand_in
        )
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
        engine = ["--load-format=dummy", f"--device={self.device}", "--max-num-batched-tokens=64"]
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
        return [
            self.on_gpu("nccl", ring, self.device, NCCL_DEBUG=os.environ.get("NCCL_DEBUG", "WARN"))
        ]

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
        if not self.stand_in or self.device == "rocm":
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
        if self.device == "rocm":
            return [self.on_gpu("drill", *self.berth("check"))]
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
    device = os.environ.get("DEVICE") or usual_device()
    if device not in ("cuda", "rocm"):
        parser.error(f"DEVICE is {device!r}, but must be cuda or rocm")
    set_environment(build, asked.stand_in, device)
    stages = Parts(build, asked.stand_in, device).stages()
    known = [part.name for stage in stages for part in stage.parts]
    known = [name for name in known if device == "cuda" or name not in ONLY_CUDA]
    if unknown := set(asked.parts) - set(known):
        parser.error(f"{min(unknown)} is not one of: {' '.join(known)}")
    names = {"build", *(asked.parts or known)} - ({"build"} if asked.built else set())
    patience = os.environ.get("PATIENCE") or str(STAND_IN_PATIENCE * asked.stand_in)
    if not patience.isdigit():
        parser.error(f"PATIENCE is {patience!r}, but must be a whole number of seconds")

    machine = (
        NOT_A_GPU
        if asked.stand_in
        else describe_gpus()
        if device == "cuda"
        else describe_amd_gpus()
    )
    run = Run(logs, SECONDS, int(patience))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.stopping.set())
    run.say(machine)
    run.say(describe_software(device))
    for stage in chosen_stages(stages[:1], names):  # all else waits for it, so it has no limit
        run.run_stage(stage, stage.seconds)
    if "build" in run.unproved():
        compiler = "nvcc" if device == "cuda" else "clang-19, lld-19"
        run.say(
            f"The build needs {compiler}, and Berth's libraries or tools/gather-libraries' copy."
        )
        sys.exit(1)
    if asked.stand_in:
        run.say(describe_stand_in(build, device))
    run.run_stages(chosen_stages(stages[1:], names))
    run.say("\n".join(["", machine, *run.verdict_lines, f"The logs are in {logs}."]))
    if unproved := run.unproved():
        again = f"PARTS='{' '.join(unproved)}'" + " STAND_IN=1" * asked.stand_in
        again += f" DEVICE={device}" * (device != usual_device())
        run.say(f"To run what did not pass: make gpu-check {again}")
    sys.exit(bool(unproved))


if __name__ == "__main__":
    main()
