"""Ranks whose exchanges a test can watch or hold up.

They join by the public calls, as a program with its own network would have them do. Underneath is
a copy of the library's transport between threads, whose clock moves only when a test lets it."""

import ctypes
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_double, c_size_t, c_void_p

from support.native import BUILD, abi, call

EXCHANGE = abi.field_type(abi.Ranks, "exchange")
TICK = 0.1


class WatchedRanks:
    """Unless a rank has been held up, closing fails if any of them did not end well.

    Rank 0 calls `before_exchange` before each of its exchanges. The ranks claim to be on that
    many `hosts`."""

    def __init__(self, count, before_exchange=None, hosts=1):
        self.library = ctypes.CDLL(str(BUILD / "tests" / "c" / "libthread_transport.so"))
        self.library.thread_transport_create.restype = c_void_p
        self.library.thread_transport_table.restype = POINTER(abi.Ranks)
        self.handle = c_void_p(self.library.thread_transport_create(c_size_t(count), False))
        self.before_exchange = before_exchange or (lambda: None)
        self.left, self.held_up, self.closing = [math.inf] * count, {}, threading.Event()
        self.tables = [self.table_of(rank) for rank in range(count)]
        for table in self.tables:
            table.on_this_host = count // hosts
            table.index_on_host %= table.on_this_host
        self.leader = ctypes.pointer(self.tables[0])
        self.threads = ThreadPoolExecutor(count)
        self.followers = [
            self.threads.submit(call, "berth_follow", byref(table)) for table in self.tables[1:]
        ]

    def table_of(self, rank):
        plain = self.library.thread_transport_table(self.handle, c_size_t(rank)).contents

        def exchange(*arguments):
            if rank == 0:
                self.before_exchange()
            self.left[rank] -= 1
            if self.left[rank] == -1:
                self.held_up[rank]()
            return plain.exchange(*arguments)

        table = abi.Ranks.from_buffer_copy(plain)
        table.exchange = EXCHANGE(exchange)
        return table

    def stall(self, rank, exchanges=0, doing=None):
        """After that many more exchanges the rank is away: `doing` that, or asleep for good."""
        self.held_up[rank] = doing or self.sleep_for_good
        self.left[rank] = exchanges

    def let_time_pass(self, seconds=TICK):
        self.library.let_time_pass(c_double(seconds))

    def compute(self, seconds=math.inf):
        """Lets up to that much time pass. Waking for every tick takes this thread CPU time."""
        while seconds > 0 and not self.closing.wait(0.003):
            self.let_time_pass()
            seconds -= TICK

    def sleep_for_good(self):
        self.threads.submit(self.compute).result()

    def close(self):
        try:
            if not self.held_up:
                call("berth_dismiss", self.leader)
                for follower in self.followers:
                    follower.result()
        finally:
            self.library.thread_transport_fail(self.handle, b"the test has ended")
            self.closing.set()
            self.threads.shutdown()
            self.library.thread_transport_destroy(self.handle)
