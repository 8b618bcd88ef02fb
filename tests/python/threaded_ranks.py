"""The ranks of an engine as threads of this process, over tests/c/threaded_ranks.c."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_size_t, c_void_p

from native import BUILD, call
from structs import Ranks

network = ctypes.CDLL(str(BUILD / "tests" / "c" / "libthreaded_ranks.so"))
network.network_create.restype = c_void_p
network.network_rank.restype = POINTER(Ranks)


class ThreadedRanks:
    """Unless a rank has been stalled, closing fails if any of them did not end well."""

    def __init__(self, count):
        self.handle = c_void_p(network.network_create(c_size_t(count)))
        tables = [network.network_rank(self.handle, c_size_t(rank)) for rank in range(count)]
        self.leader = tables[0] if count > 1 else None
        self.threads = ThreadPoolExecutor(count)
        self.followers = [self.threads.submit(call, "berth_follow", table) for table in tables[1:]]
        self.stalled = False

    def stall(self, rank, exchanges=0):
        self.stalled = True
        network.network_stall(self.handle, c_size_t(rank), c_size_t(exchanges))

    def close(self):
        try:
            if self.leader and not self.stalled:
                call("berth_dismiss", self.leader)
                for follower in self.followers:
                    follower.result()
        finally:
            network.network_cut(self.handle)
            self.threads.shutdown()
            network.network_destroy(self.handle)
