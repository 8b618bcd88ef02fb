/* Attention's outer loop, over blocks of positions. Sequences with a common prefix have the same
 * pages there, so their queries take each such block together, and it is read once for all of them.
 * A query's sums don't depend on its company, and its blocks are merged in order either way. */
#include "backend/cpu/tuned/attend.h"

static bool share_block(const query_place *a, const query_place *b, size_t start) {
    size_t page = start / PAGE_TOKENS;
    return a->rows == b->rows ||
           (size_min(a->last, b->last) >= start + ATTENTION_BLOCK - 1 &&
            memcmp(a->pages + page, b->pages + page, BLOCK_PAGES * sizeof *a->pages) == 0);
}

void TUNED(attend)(const attention_part *part, void *workspace) {
    const attention_op *job = part->job;
    query_place places[MAX_ATTENTION_QUERIES];
    softmax merged[MAX_ATTENTION_QUERIES];
    size_t first_seen = SIZE_MAX, last_seen = 0;
    for (size_t q = 0; q < part->queries; q++) {
        places[q] = place_query(part, q);
        merged[q] = places[q].start;
        memset(places[q].output, 0, attention_value_size(job) * sizeof(float));
        first_seen = size_min(first_seen, places[q].first);
        last_seen = size_max(last_seen, places[q].last);
    }
    for (size_t start = first_seen / ATTENTION_BLOCK * ATTENTION_BLOCK; start <= last_seen;
         start += ATTENTION_BLOCK) {
        for (size_t first = 0, end = 1; first < part->queries; first = end++) {
            while (end < part->queries && share_block(&places[end - 1], &places[end], start))
                end++;
            shared_block block = {job,         part->kv_head,  start,
                                  end - first, places + first, merged + first};
            if (places[end - 1].last >= start)
                (job->latent ? TUNED(attend_latent) : TUNED(attend_paged))(&block, workspace);
        }
    }
    for (size_t q = 0; q < part->queries; q++)
        finish_query(part, q, places[q].output, merged[q]);
}
