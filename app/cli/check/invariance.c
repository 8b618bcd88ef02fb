/* The trials that change how the work is done, and expect no bit of the result to change. */
#include "app/cli/check/drill.h"
#include "app/common/output.h"

/* A prime, so that chunks end in the middle of pages and tiles. */
enum { ODD_CHUNK = 7 };

/* A tiny model can finish the probe before this thread gets to ask for the move. */
enum { MOST_MOVE_ATTEMPTS = 100 };

static berth_status expect_fresh_from_cache(drill *self, size_t *cached, berth_error *error) {
    trace found;
    TRY(drill_probe(self, &found, error));
    *cached = found.cached_tokens;
    return trace_expect_equal(&found, &self->fresh, error);
}

static berth_status expect_fresh_one_by_one(drill *self, berth_error *error) {
    trace found;
    TRY(berth_flush_cache(self->engine, error));
    TRY(probe_run(self->engine, 1, &found, error));
    return trace_expect_equal(&found, &self->fresh, error);
}

static berth_status expect_fresh_with(drill *self, const berth_options *options,
                                      berth_error *error) {
    TRY(drill_restart(self, options, error));
    return drill_expect_fresh(self, error);
}

berth_status try_same_bits(drill *self, finding *result, berth_error *error) {
    size_t cached = 0;
    STAGE("from the prefix cache", expect_fresh_from_cache(self, &cached, error));
    STAGE("one sequence at a time", expect_fresh_one_by_one(self, error));
    TRY(berth_flush_cache(self->engine, error));
    STAGE("scored as a prompt", probe_rescore(self->engine, &self->fresh, error));

    /* Fewer threads where possible: more than there are cores would only wait for each other. */
    berth_options rethreaded = self->options;
    rethreaded.threads = self->info.threads > 1 ? self->info.threads - 1 : 2;
    STAGE("on another number of threads", expect_fresh_with(self, &rethreaded, error));

    berth_options chunked = self->options;
    chunked.max_batch_tokens = ODD_CHUNK + (self->info.max_batch_tokens == ODD_CHUNK);
    chunked.max_num_seqs = size_min(self->info.max_num_seqs, chunked.max_batch_tokens);
    STAGE("in small chunks", expect_fresh_with(self, &chunked, error));

    size_t batch =
        size_min(PROBE_SEQUENCES, size_min(self->info.max_num_seqs, self->info.max_batch_tokens));
    buffer_format(&result->summary,
                  "%d logprobs equal at batch %zu and 1, in chunks of %zu and %zu, on %zu and %zu "
                  "threads, from %zu cached tokens; decode equals prefill",
                  PROBE_LOGPROBS, batch, self->info.max_batch_tokens, chunked.max_batch_tokens,
                  self->info.threads, rethreaded.threads, cached);
    put_size(result->figures, "logprobs", PROBE_LOGPROBS);
    put_size(result->figures, "cached_tokens", cached);
    put_size(result->figures, "other_threads", rethreaded.threads);
    put_size(result->figures, "other_chunk", chunked.max_batch_tokens);
    return drill_restart(self, &self->options, error);
}

static berth_status shuffle_under_load(drill *self, size_t *in_flight, size_t *slots_moved,
                                       berth_error *error) {
    probe running;
    trace found;
    TRY(berth_flush_cache(self->engine, error));
    TRY(probe_start(&running, self->engine, error));
    *in_flight = drill_report(self).requests;
    berth_status moving = drill_shuffle(self, slots_moved, error);
    berth_status finishing = probe_finish(&running, &found, moving == BERTH_OK ? error : NULL);
    TRY(moving);
    TRY(finishing);
    return trace_expect_equal(&found, &self->fresh, error);
}

static berth_status count_bytes_moved(const drill *self, size_t *bytes, berth_error *error) {
    uint64_t first_digest = 0;
    for (size_t rank = 0; rank < self->info.ranks; rank++) {
        berth_rank_report report = {.size = sizeof report};
        TRY(berth_get_rank_reports(self->engine, rank, 1, &report, error));
        if (rank == 0)
            first_digest = report.map_digest;
        if (report.map_digest != first_digest)
            return fail(error, BERTH_CONFLICT, "rank %zu has other expert maps than rank 0", rank);
        *bytes += report.block_bytes_sent;
    }
    return BERTH_OK;
}

/* In a tiny model, a shuffle may leave every rank with the experts that it had. */
static berth_status move_between_ranks(drill *self, size_t *slots_moved, size_t *bytes,
                                       berth_error *error) {
    for (int attempt = 0; attempt < MOST_MOVE_ATTEMPTS; attempt++) {
        TRY(count_bytes_moved(self, bytes, error));
        if (*bytes > 0 || self->info.ranks == 1 || self->info.experts == 1)
            return BERTH_OK;
        TRY(drill_shuffle(self, slots_moved, error));
    }
    return fail(error, BERTH_CONFLICT, "no expert went from one rank to another in %d shuffles",
                MOST_MOVE_ATTEMPTS);
}

berth_status try_expert_moves(drill *self, finding *result, berth_error *error) {
    if (!self->info.experts) {
        result->skipped = true;
        buffer_append_text(&result->summary, "a dense model has no experts to move");
        return BERTH_OK;
    }
    size_t in_flight = 0, slots_moved = 0;
    for (int attempt = 0; in_flight == 0; attempt++) {
        if (attempt == MOST_MOVE_ATTEMPTS)
            return fail(error, BERTH_CONFLICT, "no request was in flight at any of %d moves",
                        attempt);
        STAGE("during a move", shuffle_under_load(self, &in_flight, &slots_moved, error));
    }
    if (slots_moved == 0 && self->info.experts > 1)
        return fail(error, BERTH_CONFLICT, "a shuffled placement moved no slot");
    size_t bytes_moved = 0;
    TRY(move_between_ranks(self, &slots_moved, &bytes_moved, error));

    /* Those requests may have ended before the last layers moved. */
    TRY(berth_flush_cache(self->engine, error));
    STAGE("after a move", drill_expect_fresh(self, error));
    STAGE("after a move", drill_expect_fresh_digest(self, error));

    size_t redundant = self->info.expert_slots - self->info.experts;
    buffer_format(&result->summary,
                  "%zu slots moved under %zu requests, with %zu redundant in a layer; logprobs, "
                  "routes and digest equal",
                  slots_moved, in_flight, redundant);
    if (self->info.ranks > 1) {
        buffer_format(&result->summary, "; %s went between ranks", in_bytes(bytes_moved).text);
        put_size(result->figures, "bytes_between_ranks", bytes_moved);
    }
    put_size(result->figures, "slots_moved", slots_moved);
    put_size(result->figures, "requests_in_flight", in_flight);
    put_size(result->figures, "redundant_experts", redundant);
    return BERTH_OK;
}

berth_status try_one_process(drill *self, finding *result, berth_error *error) {
    berth_options alone = self->options;
    alone.ranks = NULL;
    alone.tensor_parallel_size = alone.data_parallel_size = 0;
    alone.placement = NULL;
    alone.placement_count = alone.redundant_experts = 0;
    berth_close(self->engine);
    self->engine = NULL;
    berth_status status = berth_open(&alone, &self->engine, error);
    if (status == BERTH_NO_MEMORY) {
        result->skipped = true;
        buffer_format(&result->summary, "on one rank, %s", error->message);
        return BERTH_OK;
    }
    TRY(status);
    TRY(drill_expect_fresh(self, error));
    TRY(drill_expect_fresh_digest(self, error));
    buffer_format(&result->summary, "logprobs, routes and digest on %zu ranks equal one rank's",
                  self->info.ranks);
    return BERTH_OK;
}
