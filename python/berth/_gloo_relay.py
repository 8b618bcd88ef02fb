"""Receives a trainer's weights by gloo, for `berth serve`, which starts this as a process.

Standard input is a socket to the server. app/server/routes/sync/relay.c describes what passes over
it, and keeps the time.
"""

from __future__ import annotations

import datetime
import json
import math
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# torch's name for a dtype: its name in a safetensors file, and its bytes.
DTYPES = {
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "bool": ("BOOL", 1),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "int16": ("I16", 2),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
}
MARK_BYTES = 16
LONGEST_WAIT = 7 * 24 * 3600


class RelayError(Exception):
    """Its message is for the trainer."""


def send_frame(server: socket.socket, data: bytes | memoryview, sign: int = 1) -> None:
    server.sendall(struct.pack("=q", sign * len(data)))
    server.sendall(data)


def join(order: dict[str, Any]) -> list[Any]:
    """The trainer counts every rank of the engine, so each gets a member of the group."""
    import torch.distributed as dist

    name, world_size = order["name"], order["world_size"]
    timeout = datetime.timedelta(seconds=min(2 * (order["seconds"] or math.inf), LONGEST_WAIT))

    def member(rank: int) -> Any:
        store = dist.TCPStore(order["host"].strip("[]"), order["port"], world_size, False, timeout)
        # The prefixes that torch.distributed gives a named group's backend for the CPU.
        own = dist.PrefixStore(f"{name}/{name}//cpu/", store)
        return dist.ProcessGroupGloo(own, rank, world_size, timeout)

    ranks = range(order["rank_offset"], order["rank_offset"] + order["ranks"])
    pool = ThreadPoolExecutor(len(ranks))
    try:
        return list(pool.map(member, ranks))
    except RuntimeError as error:
        raise RelayError(f"the trainer's gloo group can't be joined: {error}") from error


def describe(tensors: list[Any]) -> tuple[bytes, list[int]]:
    """The header of a safetensors file of them, and the bytes of each."""
    entries, sizes, end = [], [], 0
    for name, dtype, shape in tensors:
        if dtype.removeprefix("torch.") not in DTYPES:
            raise RelayError(f'{name} has the unknown dtype "{dtype}"')
        stored, value_bytes = DTYPES[dtype.removeprefix("torch.")]
        sizes.append(value_bytes * math.prod(shape))
        entry = {"dtype": stored, "shape": shape, "data_offsets": [end, end := end + sizes[-1]]}
        entries.append(f"{json.dumps(name)}:{json.dumps(entry)}")
    header = f"{{{','.join(entries)}}}".encode()
    return struct.pack("<Q", len(header)) + header, sizes


def receive(members: list[Any], room: memoryview) -> None:
    """All the members receive into the same room. gloo takes a shorter broadcast without a word,
    so the room's end is marked first."""
    import torch

    mark = os.urandom(min(MARK_BYTES, len(room)))
    room[-len(mark) :] = mark
    tensor = torch.frombuffer(room, dtype=torch.uint8)
    try:
        for work in [member.broadcast(tensor, 0) for member in members]:
            work.wait()
    except RuntimeError as error:
        raise RelayError(f"the trainer has died, or has left its group: {error}") from error
    if len(mark) >= 8 and room[-len(mark) :] == mark:
        raise RelayError(
            f"the trainer sends other counts than it announced: fewer than {len(room)} bytes came"
        )


def relay_call(server: socket.socket, members: list[Any], order: dict[str, Any]) -> None:
    header, sizes = describe(order["tensors"])
    send_frame(server, header)
    sizes = [sum(sizes)] if order["flattened"] else sizes
    staging = memoryview(bytearray(max(sizes, default=0)))
    for size in sizes:
        if size > 0:
            receive(members, staging[:size])
            send_frame(server, staging[:size])


def serve(server: socket.socket) -> None:
    try:
        import torch.distributed  # noqa: F401 (it takes seconds, which the trainer is not charged)
    except ImportError as error:
        raise RelayError(f"gloo needs PyTorch: {error}") from error
    send_frame(server, b"")
    members: list[Any] = []
    for line in server.makefile("rb"):
        if members:
            relay_call(server, members, json.loads(line))
        else:
            members = join(json.loads(line))
        send_frame(server, b"")


def main() -> None:
    server = socket.socket(fileno=0)
    try:
        serve(server)
    except Exception as error:
        message = str(error) if isinstance(error, RelayError) else f"the relay failed: {error!r}"
        send_frame(server, message.encode(errors="replace"), sign=-1)
    finally:
        os._exit(0)  # gloo's threads may be waiting for the trainer


if __name__ == "__main__":
    main()
