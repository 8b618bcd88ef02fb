#include "schedule/drafts.h"

/* A right draft is lost if its sequence is held, which is likely to happen again. */
enum { TOKENS_AFTER_A_HOLD = 16 };

/* A sequence's last token gets no row. */
size_t drafts_most_tokens(const scheduler *queue, const sequence *owner) {
    if (owner->length + 1 >= owner->final_length || owner->length < owner->drafts_from)
        return 0;
    return size_min(owner->final_length - owner->length - 1,
                    kv_cache_most_drafted(&queue->cache, &owner->table, owner->length));
}

size_t drafts_spare_rows(const scheduler *queue) {
    return size_min(queue->limits.rows - queue->rows,
                    queue->limits.logits_rows - queue->logits_rows);
}

/* One token of each draft at a time, so that none takes all the room. */
size_t drafts_add(scheduler *queue, double least_chance) {
    size_t spare = drafts_spare_rows(queue), added = 0, before = SIZE_MAX;
    for (size_t depth = 0; added != before; depth++) {
        before = added;
        for (sequence *next = queue->first; next && next->running && added < spare;
             next = next->after) {
            if (!sequence_is_sampled(next) || next->draft_rows != depth ||
                depth == next->draft.count || next->draft.chances[depth] < least_chance ||
                !kv_cache_add_drafted(&queue->cache, &next->table, next->length + depth, added))
                continue;
            queue->drafts += depth == 0;
            next->draft_rows++;
            added++;
        }
    }
    queue->draft_tokens += added;
    return added;
}

static void accept(scheduler *queue, sequence *owner) {
    owner->draft_rows--;
    owner->computed = owner->logits_from = owner->length;
    kv_cache_accept_drafted(&queue->cache, &owner->table);
    sequence_publish(&queue->cache, owner);
    queue->accepted_tokens++;
    queue->computed_tokens++;
}

static void reject(scheduler *queue, sequence *owner) {
    if (draft_is_right(owner))
        owner->drafts_from = owner->length + TOKENS_AFTER_A_HOLD;
    owner->draft_rows = 0;
    kv_cache_drop_drafted(&queue->cache, &owner->table, owner->computed);
}

/* Backwards, so as not to come to a row that has just been given its owner. */
bool drafts_accept(scheduler *queue) {
    logits_row *rows = queue->logits.rows;
    bool any = false;
    for (size_t index = queue->logits.count; index-- > 0;) {
        sequence *owner = rows[index].owner;
        rows[index].owner = NULL;
        /* An owner that scores its prompt has earlier rows too. */
        if (!owner || owner->draft_rows == 0 || rows[index].position + 2 != owner->length)
            continue;
        if (owner->held || !draft_is_right(owner)) {
            reject(queue, owner);
            continue;
        }
        accept(queue, owner);
        rows[index + 1] = (logits_row){.owner = owner, .position = owner->length - 1};
        any = true;
    }
    return any;
}
