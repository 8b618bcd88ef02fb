/* ABI versioning: public structs start with their size, so that a program built against an older or
 * newer berth.h keeps working. */
#ifndef BERTH_BASE_SIZED_H
#define BERTH_BASE_SIZED_H

#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

/* A field that was added inside the padding at a struct's end would not change its size. */
#define ENDS_WITH(type, field)                                                                     \
    _Static_assert(offsetof(type, field) + sizeof((type){0}.field) == sizeof(type),                \
                   #type " must end with this field, without padding: update ENDS_WITH")
/* NOLINTBEGIN(bugprone-sizeof-expression) */
ENDS_WITH(berth_options, draft_min_chance);
ENDS_WITH(berth_info, suffix_bytes);
ENDS_WITH(berth_encoding, meter);
ENDS_WITH(berth_chat_options, default_kwargs);
ENDS_WITH(berth_sampling, logprob_token_count);
ENDS_WITH(berth_reply, last_token_at);
ENDS_WITH(berth_sample, ranks);
ENDS_WITH(berth_report, accepted_tokens);
ENDS_WITH(berth_rank_report, counting_seconds);
ENDS_WITH(berth_ranks, index_on_host);
ENDS_WITH(berth_rebalancing, slots_moved);
ENDS_WITH(berth_planning, load);
ENDS_WITH(berth_tensor, bytes);
ENDS_WITH(berth_update, sender);
ENDS_WITH(berth_group, watch);
ENDS_WITH(berth_broadcast, watch);
ENDS_WITH(berth_handles, watch);
ENDS_WITH(berth_model_file, name);
ENDS_WITH(berth_sampling_field, help);
ENDS_WITH(berth_option, default_text);
ENDS_WITH(berth_expert_table, load);
/* NOLINTEND(bugprone-sizeof-expression) */

static inline size_t sized_size(const void *theirs) {
    return *(const size_t *)theirs;
}

static inline berth_status sized_check(const void *theirs, const char *type, berth_error *error) {
    size_t size = theirs ? sized_size(theirs) : 0;
    if (size <= sizeof size || size > 4 * KIB || size % sizeof size != 0)
        return fail(error, BERTH_INVALID, "the size field of a %s must be its sizeof, but is %zu",
                    type, size);
    return BERTH_OK;
}

/* Fields that the caller does not know are zero. One that we don't know must be. */
static inline berth_status sized_read(void *ours, size_t our_size, const void *theirs,
                                      const char *type, berth_error *error) {
    TRY(sized_check(theirs, type, error));
    size_t size = sized_size(theirs);
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i] != 0)
            return fail(error, BERTH_UNSUPPORTED, "a %s sets a field that Berth %s does not have",
                        type, berth_version());
    memset(ours, 0, our_size);
    memcpy(ours, theirs, size_min(size, our_size));
    return BERTH_OK;
}

/* Fills as much as the caller has room for, with zeros for what we don't know. */
static inline void sized_write(void *theirs, const void *ours, size_t our_size) {
    size_t size = sized_size(theirs);
    if (size <= 4 * KIB)
        memset(theirs, 0, size);
    memcpy(theirs, ours, size_min(size, our_size));
    memcpy(theirs, &size, sizeof size);
}

#endif
