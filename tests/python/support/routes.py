"""The server's routes, and the key that each needs."""

import re

from support.checkpoints import NORM

OPEN = {"/", "/health", "/ping", "/ready"}
READS_ONLY = re.compile(
    r"/(v1/.*|inference/.*|generate|(de)?tokenize|metrics|load|version|health_generate|is_.*|.*_info"
    r"|get_world_size/?|health/|get_weight_version|berth/(status|history|ranks))"
)


def every_route(server):
    for methods, path in re.findall(r"<td>([A-Z, ]+)<td><code>(.*?)</code>", server.get("/")):
        yield from ((method, path.replace("*", NORM)) for method in methods.split(", "))


def needs_admin(method, path):
    return not READS_ONLY.fullmatch(path) and (method, path) != ("GET", "/berth/experts")


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}
