"""A native build of llama.cpp or ik_llama.cpp, found from the path of its llama-bench."""

import argparse
import hashlib
import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from convert import write_gguf

SOURCES = Path(__file__).resolve().parent / "peer"

# As Linux and the peers name them. A peer built without one that the machine has is no baseline.
INSTRUCTIONS = {"avx2": "AVX2", "fma": "FMA", "avx512f": "AVX512", "asimd": "NEON"}

# The least share of the distinct tokens that a uniform draw would give.
LEAST_VARIETY = 0.75


class Format(NamedTuple):
    quantization: str  # Berth's
    gguf: str


FORMATS = {
    "bf16": Format("auto", "BF16"),
    "int8": Format("int8", "Q8_0"),
    "int4": Format("int4", "Q4_0"),
}


class Unfair(Exception):
    """A run that ended well, but did other work than it was meant to."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def execute(*words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in words]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=os.environ | variables
    )
    if done.returncode:
        ending = "\n".join(done.stderr.strip().splitlines()[-8:])
        raise RuntimeError(f"{shlex.join(command)} ended with status {done.returncode}:\n{ending}")
    return done


def fingerprint(*parts: object) -> str:
    """For a cached file's name. A path stands for its file's size and time of change."""
    facts = [(x.stat().st_size, x.stat().st_mtime_ns) if isinstance(x, Path) else x for x in parts]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def model_fingerprint(folder: Path) -> str:
    return fingerprint(folder / "config.json", *sorted(folder.glob("*.safetensors")))


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """The file exists only when it is whole, so an interrupted run does no harm."""
    if not path.exists():
        note(f"writing {path}")
        partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
        try:
            write(partial)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def distinct_among(draws: int, choices: int) -> float:
    """How many different values that many uniform draws give, on average."""
    return choices * -math.expm1(draws * math.log1p(-1 / choices))


def check_tokens(log: str, least: int, vocabulary: int) -> None:
    """Reads what peer/spy.c printed."""
    found = re.search(r"^spy: (\d+) tokens, (\d+) distinct$", log, re.MULTILINE)
    fed, distinct = map(int, found.groups()) if found else (0, 0)
    if fed < least:
        raise Unfair(f"its model was seen to run {fed} tokens of {least}")
    if distinct < LEAST_VARIETY * distinct_among(fed, vocabulary):
        raise Unfair(f"its {fed} tokens are not random: {distinct} distinct")


def missing_instructions(cpuinfo: str, system: str) -> list[str]:
    flags = cpuinfo.split()
    wanted = (name for flag, name in INSTRUCTIONS.items() if flag in flags)
    return [name for name in wanted if not re.search(rf"\b{name} = 1\b", system)]


@dataclass(frozen=True)
class Peer:
    name: str
    bench: Path
    options: tuple[str, ...]
    source: Path
    libraries: tuple[Path, ...]

    @staticmethod
    def parse(text: str) -> "Peer":
        """Reads `NAME=PATH OPTION...`."""
        name, _, rest = text.partition("=")
        words = shlex.split(rest)
        if not re.fullmatch(r"[\w.-]+", name) or not words:
            raise argparse.ArgumentTypeError(f"{text!r} is not like 'NAME=PATH/llama-bench -fa 1'")
        bench = Path(words[0]).expanduser().resolve()
        if not bench.is_file():
            raise argparse.ArgumentTypeError(f"there is no file {bench}")
        build = bench.parent.parent
        cache = build / "CMakeCache.txt"
        settings = cache.read_text() if cache.exists() else ""
        source = re.search(r"^CMAKE_HOME_DIRECTORY:\w+=(.+)$", settings, re.MULTILINE)
        libraries = (*build.rglob("libllama.so"), *build.rglob("libggml*.so")) if source else ()
        if not source or not libraries:
            raise argparse.ArgumentTypeError(
                f"{bench} must be in the bin folder of a CMake build with shared libraries"
            )
        return Peer(name, bench, tuple(words[1:]), Path(source[1]), libraries)

    @property
    def is_ik(self) -> bool:
        return "repack_tensors" in (self.source / "include" / "llama.h").read_text()

    def compile(self, work: Path, name: str, *flags: object) -> Path:
        source = SOURCES / f"{name}.c"
        key = fingerprint(source.read_text(), *self.libraries)
        headers = [f"-I{self.source / folder}" for folder in ("include", "ggml/include")]
        words = [os.environ.get("CC", "cc"), "-O2", *headers, source, *flags]
        return cached(work / f"{self.name}-{name}-{key}", lambda path: execute(*words, "-o", path))

    def driver(self, work: Path) -> Path:
        folders = {f"-Wl,-rpath,{library.parent}" for library in self.libraries}
        fork = ["-DIK_LLAMA"] if self.is_ik else []
        return self.compile(work, "driver", *fork, *self.libraries, *folders)

    def check_build(self, work: Path) -> None:
        system = execute(self.driver(work), "system", *self.options).stdout
        if missing := missing_instructions(Path("/proc/cpuinfo").read_text(), system):
            raise RuntimeError(
                f"{self.name} was built without {' and '.join(missing)}, which this machine has; "
                "build it with -DGGML_NATIVE=ON"
            )

    def watch(self, work: Path, words: Sequence[object], least: int, vocabulary: int) -> str:
        """Runs a command that must feed the model at least that many random tokens."""
        spy = self.compile(work, "spy", "-shared", "-fPIC", "-ldl")
        done = execute(*words, *self.options, LD_PRELOAD=str(spy.resolve()))
        check_tokens(done.stderr, least, vocabulary)
        return done.stdout

    def gguf(self, work: Path, folder: Path, kind: str) -> Path:
        """The model in one of FORMATS, as this peer's llama-quantize writes it by default."""
        stem, gguf = f"model-{model_fingerprint(folder)}", FORMATS[kind].gguf
        whole = cached(work / f"{stem}-BF16.gguf", lambda path: write_gguf(folder, path))
        if kind == "bf16":
            return whole
        quantize = self.bench.with_name("llama-quantize")
        target = work / f"{stem}-{self.name}-{gguf}.gguf"
        return cached(target, lambda path: execute(quantize, whole, path, gguf))


def some_of(names: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = text.split(",")
        if unknown := [name for name in chosen if name not in names]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(names)}")
        return [name for name in names if name in chosen]

    return parse


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return int(text)

    return count


def make_parser(description: str, formats: list[str]) -> argparse.ArgumentParser:
    """With the arguments that compare.py and accuracy.py share."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "model",
        type=Path,
        help="the folder of a Qwen3-MoE, a Granite-MoE or a shape of make_shape.py, in BF16",
    )
    add("--work", type=Path, required=True, help="a folder that keeps GGUF files between runs")
    add(
        "--peer",
        type=Peer.parse,
        action="append",
        default=[],
        metavar="'NAME=PATH OPTION...'",
        help="a peer's llama-bench, in its build folder, and options for it; may be repeated",
    )
    choices = f"of {','.join(FORMATS)} (default: {','.join(formats)})"
    add("--formats", type=some_of(list(FORMATS)), default=formats, help=choices)
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=at_least(1), default=cores, help=f"for every engine (default: {cores})")
    add("--kernels", default="auto", help="Berth's (default: auto)")
    return parser


def exit_status(compare: Callable[[argparse.Namespace], bool], settings: argparse.Namespace) -> int:
    try:
        settings.work.mkdir(parents=True, exist_ok=True)
        return 0 if compare(settings) else 1
    except (OSError, RuntimeError, ValueError) as error:
        note(f"error: {error}")
        return 2
