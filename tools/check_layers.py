"""Checks the dependencies among the files of src/ and app/: none runs up the layers, and they form
no cycle. Also checks that the library calls nothing that belongs to its host program.

A file depends on the headers that it includes. Given a build folder, it also depends on the files
whose functions or data its object uses."""

import argparse
import graphlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

# Lowest first. A file is in the longest folder that holds it, and may use that and those before it.
LAYERS = [
    "include",
    "src/base",
    "src/text",
    "src/grammar",
    "src/checkpoint",
    "src/backend",
    "src/cache",
    "src/model",
    "src/balance",
    "src/weights",
    "src/config",
    "src/schedule",
    "src/transport",
    "src/worker",
    "src/executor",
    "src/engine",
    "src/api",
    "app/common",
    "app/hub",
    "app/mpi",
    "app/server/state",
    "app/server/http",
    "app/server/routes",
    "app/server",
    "app/cli",
]

# A header under one of these folders (the longest) may be included only from that on its right.
VISIBLE_IN = {
    "src": "src",
    "src/base": ".",
    "src/backend/cpu": "src/backend",
    "src/backend/gpu": "src/backend",
}

SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s+(["<])([^">]+)', re.MULTILINE)
FORBIDDEN_CALL = re.compile(r"\b(exit|abort|getenv|printf|fprintf|puts)\(")

# For each file, those that it depends on, and how. Paths are relative to the root.
Graph = defaultdict[Path, dict[Path, str]]


def folder_of(path: Path, folders: list[str]) -> str | None:
    return max((each for each in folders if path.is_relative_to(each)), key=len, default=None)


def add_includes(graph: Graph, root: Path, files: set[Path]) -> None:
    for source in files:
        for quote, name in INCLUDE.findall((root / source).read_text()):
            searched = ([str(source.parent)] if quote == '"' else []) + ["src", ".", "include"]
            tried = (Path(os.path.normpath(Path(folder, name))) for folder in searched)
            if header := next((each for each in tried if each in files), None):
                graph[source][header] = "includes"


def built_objects(root: Path, build: Path, files: set[Path]) -> dict[str, Path]:
    """The source of each object that the build is configured to make of `files`."""
    sources = {root / each: each for each in files}
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if source := sources.get(Path(entry["file"]).resolve()):
            words = shlex.split(entry["command"])
            objects[str(Path(entry["directory"], words[words.index("-o") + 1]))] = source
    return objects


def add_links(graph: Graph, objects: dict[str, Path]) -> None:
    listing = subprocess.check_output(["nm", "-A", "-P", "-g", *objects], text=True)
    definers: dict[str, set[Path]] = defaultdict(set)
    users: dict[str, set[Path]] = defaultdict(set)
    for line in listing.splitlines():
        name, _, rest = line.rpartition(": ")
        symbol, kind = rest.split()[:2]
        (users if kind in "Uvw" else definers)[symbol].add(objects[name])
    for symbol in sorted(users):
        for user in users[symbol]:
            for definer in definers[symbol] - {user}:
                graph[user].setdefault(definer, f"uses {symbol} of")


def layer_problems(graph: Graph, source: Path) -> Iterator[str]:
    layer = folder_of(source, LAYERS)
    if not layer:
        yield f"{source} is in no layer: add its folder to LAYERS"
        return
    for used, how in sorted(graph[source].items()):
        theirs, private = folder_of(used, LAYERS), folder_of(used, list(VISIBLE_IN))
        if theirs and LAYERS.index(theirs) > LAYERS.index(layer):
            yield f"{source} {how} {used}, but {theirs} is a higher layer than {layer}"
        elif how == "includes" and private and not source.is_relative_to(VISIBLE_IN[private]):
            yield f"{source} {how} {used}, which is private to {VISIBLE_IN[private]}"


def cycles(graph: Graph) -> Iterator[str]:
    """Cycles that share no edge. Mending them may show more."""
    left = {source: sorted(graph[source]) for source in sorted(graph)}
    while True:
        try:
            graphlib.TopologicalSorter(left).prepare()
            return
        except graphlib.CycleError as error:
            edges = list(pairwise(reversed(error.args[1])))
        yield "a cycle:" + "".join(f"\n    {a} {graph[a][b]} {b}" for a, b in edges)
        for a, b in edges:
            left[a].remove(b)


def problems(root: Path, build: Path | None) -> Iterator[str]:
    files = {
        path.relative_to(root)
        for top in ("include", "src", "app")
        for path in (root / top).rglob("*")
        if path.suffix in SUFFIXES
    }
    graph: Graph = defaultdict(dict)
    add_includes(graph, root, files)
    if build:
        objects = built_objects(root, build, files)
        built = {name: source for name, source in objects.items() if Path(name).exists()}
        if not objects:
            yield f"{build} is not a build of {root}"
        if unbuilt := set(objects.values()) - set(built.values()):
            yield f"{build} has no object for {len(unbuilt)} files, such as {min(unbuilt)}"
        if built:
            add_links(graph, built)
    for source in sorted(files):
        yield from layer_problems(graph, source)
        if source.is_relative_to("src"):
            for name in FORBIDDEN_CALL.findall((root / source).read_text()):
                yield f"{source} may not call {name}"
    yield from cycles(graph)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", nargs="?", type=Path, help="without it, only includes are checked")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1])
    arguments = parser.parse_args()
    sys.exit("\n".join(problems(arguments.root.resolve(), arguments.build)) or None)
