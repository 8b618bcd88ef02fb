/* Ranks as threads of one process, for tests. Nothing is buffered: a send ends only when its
 * receive has been posted, so an order of exchanges that could hang on some network hangs here. */
#ifndef BERTH_TESTS_THREADED_RANKS_H
#define BERTH_TESTS_THREADED_RANKS_H

#include "berth.h"

enum { MOST_THREADED_RANKS = 16 };

typedef struct network network;

BERTH_API network *network_create(size_t count);
BERTH_API void network_destroy(network *self);
BERTH_API const berth_ranks *network_rank(network *self, size_t rank);

/* After that many more exchanges, the rank takes part in none, as if it had been stopped. */
BERTH_API void network_stall(network *self, size_t rank, size_t exchanges);

/* Ends every exchange as a failure, now and later. */
BERTH_API void network_cut(network *self);

#endif
