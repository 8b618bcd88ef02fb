/* berth bench: the engine's speed and memory, beside limits that are measured in the same run. */
#include <stdio.h>
#include <string.h>

#include "app/cli/bench/bench.h"
#include "app/cli/command.h"
#include "app/common/output.h"
#include "base/error.h"
#include "base/sizes.h"

/* They run in this order, whatever the order in --only. */
#define PHASE_NAMES "memory|prefill|decode|reload|sleep"
static phase *const phases[] = {measure_memory, measure_prefill, measure_decode, measure_reload,
                                measure_sleep};

static berth_status run_phases(bench *self, berth_error *error) {
    const berth_info *info = &self->info;
    size_t taken = info->weights_bytes + info->kv_bytes + info->scratch_bytes;
    self->machine.threads = info->threads;
    self->machine.spare_bytes = info->available_bytes - size_min(taken, info->available_bytes);

    launch_describe(&self->settings->engine, info, self->reply);
    put_size(self->reply, "repeats", self->settings->repeats);
    if (!self->reply && !bench_has_limits(self))
        puts("A batch is spread over the ranks. The machine's limits are left out.");
    if (!self->reply)
        putchar('\n');
    for (size_t i = 0; i < COUNT_OF(phases); i++)
        if (self->settings->phases >> i & 1)
            TRY(phases[i](self, error));
    if (self->hash) {
        bench_print(self, "hash of the logprobs", "%s", in_hexadecimal(self->hash).text);
        put_text(self->reply, "logprobs_hash", in_hexadecimal(self->hash).text);
    }
    return reply_print(self->reply, error);
}

/* Half of them may run. */
static size_t states_for(const batch_sizes *batches) {
    size_t states = MEASURING_STATES;
    for (size_t i = 0; i < batches->count; i++)
        states = size_max(states, 2 * size_min(batches->sizes[i], UINT16_MAX));
    return states;
}

static berth_status run_bench(const char *model, void *parsed, berth_error *error) {
    bench_settings *settings = parsed;
    bench self = {.settings = settings};
    TRY(launch_resolve(&settings->engine, model, HUB_EVERYTHING, error));
    if (settings->engine.options.max_mamba_cache_size == 0)
        settings->engine.options.max_mamba_cache_size = states_for(&settings->batches);
    TRY(launch_open(&settings->engine, &self.engine, &self.info, error));
    berth_status status = reply_start(settings->json, model, &self.reply, error);
    if (status == BERTH_OK)
        status = run_phases(&self, error);
    json_object_put(self.reply);
    limits_close(&self.machine);
    berth_close(self.engine);
    return status;
}

/* Copies the item of a list like "a,b,c" that is at `*list`, and steps to the next or to NULL. */
static phrase next_item(const char **list) {
    phrase item;
    size_t length = strcspn(*list, ",");
    snprintf(item.text, sizeof item.text, "%.*s", (int)size_min(length, INT_MAX), *list);
    *list = (*list)[length] ? *list + length + 1 : NULL;
    return item;
}

static berth_status parse_phases(const flag *self, const char *text, void *field,
                                 berth_error *error) {
    const flag one = {.name = self->name, .value = PHASE_NAMES};
    unsigned *chosen = field;
    *chosen = 0;
    while (text) {
        int index = 0;
        TRY(parse_keyword(&one, next_item(&text).text, &index, error));
        *chosen |= 1U << index;
    }
    return BERTH_OK;
}

static berth_status parse_batches(const flag *self, const char *text, void *field,
                                  berth_error *error) {
    batch_sizes *batches = field;
    for (batches->count = 0; text; batches->count++) {
        if (batches->count == MOST_BATCHES)
            return fail(error, BERTH_INVALID, "%s has more than %d sizes", self->name,
                        MOST_BATCHES);
        TRY(parse_size(self, next_item(&text).text, &batches->sizes[batches->count], error));
    }
    return BERTH_OK;
}

/* clang-format off */
#define SETTING(name) offsetof(bench_settings, name)
static const flag bench_flags[] = {
    {.name = "--only", .value = "PHASE,...", .parse = parse_phases, .offset = SETTING(phases),
     .help = "Some of " PHASE_NAMES " (default: all)"},
    {.name = "--prefill", .value = "N", .parse = parse_size, .offset = SETTING(prefill),
     .least = 1, .most = INT32_MAX, .help = "Tokens to prefill (default: 512)"},
    {.name = "--decode", .value = "N", .parse = parse_size, .offset = SETTING(decode),
     .least = 1, .most = INT32_MAX,
     .help = "Tokens to decode in each sequence, if they fit (default: 128)"},
    {.name = "--batches", .value = "N,...", .parse = parse_batches, .offset = SETTING(batches),
     .least = 1, .most = INT32_MAX, .help = "Batch sizes to decode at (default: 1,8,32)"},
    {.name = "--depth", .value = "N", .parse = parse_size, .offset = SETTING(depth),
     .least = 1, .most = INT32_MAX, .help = "Also decode one sequence after a prompt this long"},
    {.name = "--repeats", .value = "N", .parse = parse_size, .offset = SETTING(repeats),
     .least = 1, .most = MOST_REPEATS, .help = "Runs behind each median (default: 5)"},
    {.name = "--json", .parse = parse_switch, .offset = SETTING(json),
     .help = "Print one JSON object"},
    {0},
};
/* clang-format on */

static const bench_settings defaults = {.engine.options.max_total_tokens = MEASURING_KV_TOKENS,
                                        .engine.options.speculation = BERTH_SPECULATION_NONE,
                                        .phases = ~0U,
                                        .repeats = 5,
                                        .prefill = 512,
                                        .decode = 128,
                                        .batches = {.sizes = {1, 8, 32}, .count = 3}};

const command bench_command = {
    .name = "bench",
    .operand = "MODEL",
    .summary = "Measures prefill, decode, reload, sleep and memory against this machine's limits",
    .details =
        "Here the KV cache defaults to 4096 tokens, and recurrent states to what --batches needs.\n"
        "Nothing is drafted unless --speculative-config asks for it.",
    .groups = (const flag_group[]){{"Flags", bench_flags, 0},
                                   {"Engine", engine_flags, SETTING(engine)},
                                   {0}},
    .defaults = &defaults,
    .settings_size = sizeof defaults,
    .run = run_bench,
};
