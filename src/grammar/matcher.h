/* All that Berth uses of xgrammar, for C. Nothing here throws, and every call that runs a caller's
 * grammar has a limit on its time and memory. */
#ifndef BERTH_GRAMMAR_MATCHER_H
#define BERTH_GRAMMAR_MATCHER_H

#include "berth.h"

/* Every token's bytes, sorted for matching. */
typedef struct matcher_vocabulary matcher_vocabulary;

/* A grammar, with the masks that have been worked out for its states so far. Threads may share it.
 */
typedef struct compiled_grammar compiled_grammar;

/* One answer's place in a grammar. One thread uses it at a time. */
typedef struct matcher matcher;

typedef struct work_limit {
    double seconds; /* of this thread's processor time, so a busy machine refuses nothing more */
    size_t bytes;
    berth_meter meter;

    /* Set by the call. */
    double spent_seconds;
    size_t kept_bytes;
} work_limit;

/* Token i is `bytes` from ends[i - 1] to ends[i]. An empty one matches nothing. */
berth_status matcher_vocabulary_create(const char *bytes, const size_t *ends, size_t count,
                                       matcher_vocabulary **created, berth_error *error);
void matcher_vocabulary_destroy(matcher_vocabulary *self);

/* `tag` is a structural tag, as JSON. Whatever xgrammar would ignore with a warning is refused.
 * The two flags are as in the schema_work of its schemas. The result does not need the vocabulary
 * to last. */
berth_status compiled_grammar_create(const matcher_vocabulary *vocabulary, const char *tag,
                                     bool bounds_strings, bool has_other_keys, work_limit *limit,
                                     compiled_grammar **created, berth_error *error);
size_t compiled_grammar_bytes(const compiled_grammar *self);
void compiled_grammar_destroy(compiled_grammar *self);

/* Accepts `token`, unless it is -1, and fills in the mask of those that may follow. `*self` is
 * created if it is NULL. `*complete` says that the answer may end here. After a failure the matcher
 * can only be destroyed. */
berth_status matcher_advance(matcher **self, const compiled_grammar *rules, int32_t token,
                             uint32_t *bits, bool *complete, work_limit *limit, berth_error *error);
void matcher_destroy(matcher *self);

#endif
