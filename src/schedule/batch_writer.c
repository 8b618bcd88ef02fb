#include "schedule/batch_writer.h"

#include "base/sizes.h"

/* Without a draft, a token that is not known yet is filled in on the device. */
static int32_t input_token(const sequence *owner, size_t position) {
    if (position < owner->length)
        return sequence_token(owner, position);
    return owner->draft_rows > 0 ? owner->draft.tokens[position - owner->length] : 0;
}

/* Adds the chunk's positions from `first` up to `end`. */
static void add_span(const kv_cache *cache, const batch *step, const chunk *part, size_t first,
                     size_t end, uint32_t *next_row) {
    const sequence *owner = part->owner;
    if (end > first)
        step->spans[step->counts->spans++] =
            (span){*next_row, (uint32_t)(end - first), (uint32_t)first, step->counts->pages};
    for (size_t position = first; position < end; position++, ++*next_row) {
        step->tokens[*next_row] = input_token(owner, position);
        step->positions[*next_row] = (uint32_t)position;
        for (size_t group = 0; group < step->groups; group++)
            batch_of_group(*step, group).slot_mapping[*next_row] =
                kv_cache_map_slot(cache, &owner->table, group, position, part->first + part->rows);
    }
}

static void add_block_tables(const kv_cache *cache, const batch *step, const chunk *part) {
    size_t end = part->first + part->rows + part->owner->draft_rows;
    for (size_t group = 0; group < step->groups; group++)
        kv_cache_write_table(cache, &part->owner->table, group, part->first, end,
                             batch_of_group(*step, group).pages + step->counts->pages);
    step->counts->pages += (uint32_t)divide_up(end, PAGE_TOKENS);
}

void write_batch(const kv_cache *cache, const chunk *chunks, size_t count, const batch *step,
                 logits_list *logits) {
    logits->count = 0;
    for (const chunk *part = chunks; part < chunks + count; part++)
        logits->count += part->logits + part->owner->draft_rows;
    *step->counts = (batch_counts){.logits = (uint32_t)logits->count};
    uint32_t next_logits = 0, next_other = step->counts->logits;
    for (const chunk *part = chunks; part < chunks + count; part++) {
        size_t end = part->first + part->rows, first_logits = end - part->logits;
        size_t drafts_end = end + part->owner->draft_rows;
        logits_row *row = logits->rows + next_logits;
        for (size_t at = first_logits; at < end; at++)
            *row++ = (logits_row){.owner = part->owner, .position = at};
        for (size_t at = end; at < drafts_end; at++)
            *row++ = (logits_row){NULL, at, true, sequence_kv_slot(part->owner, at)};
        part->owner->awaiting_row = next_logits;
        add_span(cache, step, part, part->first, first_logits, &next_other);
        add_span(cache, step, part, first_logits, drafts_end, &next_logits);
        add_block_tables(cache, step, part);
    }
    step->counts->rows = next_other;
}
