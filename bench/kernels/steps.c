/* Builds the synthetic prefill and decode batches that are timed. */
#include <stdlib.h>
#include <string.h>

#include "app/common/flags.h"
#include "base/error.h"
#include "base/random.h"
#include "bench/kernels/kernels.h"

/* Reads the digits at `*text`, and steps past them. */
static bool take_number(const char **text, size_t *number) {
    size_t length = strspn(*text, "0123456789");
    uint64_t value = 0;
    bool sound = read_digits(*text, length, &value) && value <= MAX_POSITIONS;
    *number = value;
    *text += length;
    return sound;
}

static bool take_cohort(const char **text, cohort *taken) {
    size_t count = 0;
    if (!take_number(text, &count) || count == 0)
        return false;
    if (**text != '@') {
        *taken = (cohort){.sequences = 1, .rows = count};
        return true;
    }
    ++*text;
    *taken = (cohort){.sequences = count, .rows = 1};
    return take_number(text, &taken->depth);
}

berth_status step_parse(const char *text, size_t length, step_shape *shape, berth_error *error) {
    *shape = (step_shape){0};
    if (length < sizeof shape->name)
        memcpy(shape->name, text, length);
    const char *at = shape->name;
    for (cohort *next = shape->cohorts;
         shape->count < COUNT_OF(shape->cohorts) && take_cohort(&at, next); next++) {
        shape->count++;
        shape->sequences += next->sequences;
        shape->rows += next->sequences * next->rows;
        shape->pages += next->sequences * divide_up(next->depth + next->rows, PAGE_TOKENS);
        shape->longest = size_max(shape->longest, next->depth + next->rows);
        if (!*at)
            return BERTH_OK;
        if (*at++ != '+')
            break;
    }
    return fail(error, BERTH_INVALID,
                "\"%.*s\" is not a step such as 4096, 32@512 or 1@32000+63@512", (int)length, text);
}

/* `rows.first_page` is where the sequence's block table starts. */
static void add_span(const batch *host, span rows, size_t vocabulary) {
    if (rows.rows > 0)
        host->spans[host->counts->spans++] = rows;
    for (uint32_t i = 0; i < rows.rows; i++) {
        uint32_t row = rows.first_row + i, position = rows.first_position + i;
        host->tokens[row] = (int32_t)(random_at(0, row) % vocabulary);
        host->positions[row] = position;
        host->slot_mapping[row] =
            host->pages[rows.first_page + position / PAGE_TOKENS] * PAGE_TOKENS +
            position % PAGE_TOKENS;
    }
}

/* The other cache groups follow the first. A window's has fewer pages, so sequences may share them.
 */
static void write_group(const cache_group *group, const batch *host, batch own) {
    bool has_states = group->need.kind == &recurrent_cache;
    for (size_t i = 0; i < host->counts->pages; i++)
        own.pages[i] = (uint32_t)(host->pages[i] % group->pages);
    for (size_t row = 0; row < host->counts->rows; row++)
        own.slot_mapping[row] =
            has_states ? NO_STATE
                       : (uint32_t)(host->slot_mapping[row] % (group->pages * PAGE_TOKENS));
    /* A sequence's state slot has the number of its last row. */
    for (const span *each = host->spans; has_states && each < host->spans + host->counts->spans;
         each++)
        if (each->first_row < host->counts->logits)
            own.pages[each->first_page] = own.slot_mapping[each->first_row] = each->first_row;
}

berth_status step_write(const engine_config *config, const step_shape *shape, const batch *host,
                        berth_error *error) {
    const berth_info *info = &config->info;
    if (shape->rows > info->max_batch_tokens || shape->sequences > info->max_num_seqs ||
        shape->longest > info->max_model_len)
        return fail(error, BERTH_INVALID,
                    "step %s is too large: the engine takes %zu rows, of %zu sequences that are "
                    "at most %zu tokens long",
                    shape->name, info->max_batch_tokens, info->max_num_seqs, info->max_model_len);
    for (uint32_t page = 0; page < shape->pages; page++) { /* a Fisher-Yates shuffle */
        size_t other = random_at(1, page) % (page + 1);
        host->pages[page] = host->pages[other];
        host->pages[other] = page;
    }

    /* The last row of each sequence wants logits, and those rows come first. */
    batch_counts *counts = host->counts;
    *counts = (batch_counts){.rows = (uint32_t)shape->sequences};
    for (const cohort *each = shape->cohorts; each < shape->cohorts + shape->count; each++)
        for (size_t i = 0; i < each->sequences; i++) {
            uint32_t depth = (uint32_t)each->depth, others = (uint32_t)each->rows - 1;
            add_span(host, (span){counts->rows, others, depth, counts->pages}, info->vocabulary);
            add_span(host, (span){counts->logits++, 1, depth + others, counts->pages},
                     info->vocabulary);
            counts->rows += others;
            counts->pages += (uint32_t)divide_up(each->depth + each->rows, PAGE_TOKENS);
        }
    for (size_t group = FULL_GROUP + 1; group < host->groups; group++)
        write_group(&config->cache.groups[group], host, batch_of_group(*host, group));
    return BERTH_OK;
}

berth_status step_route(const worker *rank, const experts_op *job, size_t rows,
                        berth_error *error) {
    expert_choice *choices = calloc(rows * job->per_token, sizeof *choices);
    if (!choices)
        return fail_memory(error, "a step's routing");
    for (size_t i = 0, draws = 0; i < rows * job->per_token;) {
        choices[i].slot = (uint32_t)(random_at(3, draws++) % job->slots);
        size_t same = i - i % job->per_token;
        while (choices[same].slot != choices[i].slot)
            same++;
        i += same == i;
    }
    rank->device.upload(&rank->device, (void *)job->choices, choices,
                        rows * job->per_token * sizeof *choices);
    free(choices);
    return BERTH_OK;
}

void fill_kv_cache(const worker *rank) {
    const backend *device = &rank->device;
    uint64_t words[4093]; /* a prime, so that pages differ */
    /* As float16, values from 0.5 to 2 of either sign. */
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = (random_at(2, i) & 0x87ff87ff87ff87ff) | 0x3800380038003800;
    size_t filled = size_min(sizeof words, rank->kv.bytes);
    device->upload(device, rank->kv.base, words, filled);
    for (; filled < rank->kv.bytes; filled *= 2)
        device->copy(device, rank->kv.base + filled, rank->kv.base,
                     size_min(filled, rank->kv.bytes - filled));
}
