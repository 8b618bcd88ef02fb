/* Prometheus's text format, under vLLM's names where it has one. */
#include <stdio.h>

#include "app/server/http/request.h"
#include "app/server/routes/tables.h"
#include "base/sizes.h"

typedef struct scrape {
    buffer text;
    const char *model;
    const char *name; /* of the metric being written */
} scrape;

static void begin_metric(scrape *self, const char *name, const char *type, const char *help) {
    self->name = name;
    buffer_format(&self->text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void append_label(buffer *text, const char *name, const char *value) {
    buffer_format(text, ",%s=\"", name);
    for (; *value; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n')
            buffer_append_text(text, "\\");
        buffer_append(text, *value == '\n' ? "n" : value, 1);
    }
    buffer_append_text(text, "\"");
}

/* `label` may be NULL. */
static void point(scrape *self, const char *suffix, const char *label, const char *value,
                  double number) {
    buffer_format(&self->text, "%s%s{engine=\"0\"", self->name, suffix);
    append_label(&self->text, "model_name", self->model);
    if (label)
        append_label(&self->text, label, value);
    buffer_format(&self->text, "} %.16g\n", number);
}

static void write_numbers(scrape *self, const http_request *request, const berth_report *now) {
    const server_state *state = http_state(request);
    const server_stats *counted = &state->stats;
    /* clang-format off */
    const struct {
        const char *name, *type, *help;
        double value;
    } rows[] = {
        {"vllm:num_requests_running", "gauge", "Samples in the batch.", (double)now->running},
        {"vllm:num_requests_waiting", "gauge", "Samples that wait to run.",
         (double)waiting_samples(now)},
        {"vllm:kv_cache_usage_perc", "gauge", "Share of the KV cache in use, from 0 to 1.",
         (double)now->kv_tokens_used / (double)kv_capacity(&state->served.info)},
        {"vllm:prompt_tokens_total", "counter", "Prompt tokens of ended requests.",
         (double)counted->prompt_tokens},
        {"vllm:generation_tokens_total", "counter", "Tokens sampled.", (double)now->sampled_tokens},
        {"vllm:prefix_cache_queries_total", "counter", "Prompt tokens sought in the prefix cache.",
         (double)counted->prompt_tokens},
        {"vllm:prefix_cache_hits_total", "counter", "Prompt tokens found in the prefix cache.",
         (double)counted->cached_tokens},
        {"vllm:num_preemptions_total", "counter", "Times that a sample gave up its KV.",
         (double)now->preemptions},
        {"vllm:spec_decode_num_drafts_total", "counter", "Drafts, each one sample's in one step.",
         (double)now->drafts},
        {"vllm:spec_decode_num_draft_tokens_total", "counter", "Tokens in those drafts.",
         (double)now->draft_tokens},
        {"vllm:spec_decode_num_accepted_tokens_total", "counter", "Draft tokens that were accepted.",
         (double)now->accepted_tokens},
        {"berth:state_slots", "gauge", "Room for recurrent states, running or cached.",
         (double)(state->served.info.state_slots * state->served.info.ranks)},
        {"berth:snapshots_evicted_total", "counter", "Cached recurrent states lost for lack of room.",
         (double)now->snapshots_evicted},
        {"berth:steps_total", "counter", "Forward passes.", (double)now->steps},
        {"berth:ranks", "gauge", "Ranks that share the experts.",
         (double)state->served.info.ranks},
        {"berth:balancedness", "gauge", "The ranks' mean recent load over their greatest.",
         now->balancedness},
        {"berth:rebalances_total", "counter", "Rebalances, whether or not they moved anything.",
         (double)now->rebalances},
        {"berth:slots_moved_total", "counter", "Slots that were given another expert.",
         (double)now->slots_moved},
        {"berth:missing_tensors", "gauge", "Tensors that an update must write.",
         (double)now->missing_tensors},
        {"berth:plans_captured", "gauge", "Graphs captured, all at start.",
         (double)now->plans_captured},
        {"berth:connections", "gauge", "Open connections.", (double)http_connection_count(request)},
        {"berth:request_memory_bytes", "gauge", "What requests hold of the memory budget.",
         (double)atomic_load(&state->memory.used)},
        {"berth:memory_budget_bytes", "gauge", "What they may hold.", (double)state->memory.limit},
        {"berth:log_lines_dropped_total", "counter", "Lines that stderr was too slow to take.",
         (double)log_queue_dropped(state->log)},
    };
    /* clang-format on */
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        begin_metric(self, rows[i].name, rows[i].type, rows[i].help);
        point(self, "", NULL, NULL, rows[i].value);
    }
}

static void write_labelled(scrape *self, const server_state *state, const berth_report *now) {
    const server_stats *counted = &state->stats;
    char digits[24];
    /* prime-rl sizes its concurrency by this label. */
    snprintf(digits, sizeof digits, "%zu", kv_capacity(&state->served.info));
    begin_metric(self, "vllm:cache_config_info", "gauge", "The KV cache's capacity, as a label.");
    point(self, "", "kv_cache_size_tokens", digits, 1);
    begin_metric(self, "vllm:request_success_total", "counter", "Samples ended, by reason.");
    for (size_t i = BERTH_STOPPED; i < FINISH_KINDS; i++)
        point(self, "", "finished_reason", finish_names[i], (double)counted->finishes[i]);
    begin_metric(self, "vllm:engine_sleep_state", "gauge", "1 for how deep the engine sleeps.");
    point(self, "", "sleep_state", "awake", !now->asleep);
    point(self, "", "sleep_state", "weights_offloaded", now->asleep && now->weights_bytes > 0);
    point(self, "", "sleep_state", "discard_all", now->asleep && now->weights_bytes == 0);
    begin_metric(self, "berth:state", "gauge", "1 for the present state.");
    for (size_t i = 0; i < STATE_KINDS; i++)
        point(self, "", "state", state_names[i], now->state == i);
    begin_metric(self, "berth:weight_version", "gauge", "1 for the published weight version.");
    point(self, "", "version", now->weight_version, 1);
    begin_metric(self, "berth:memory_bytes", "gauge", "Memory held now.");
    point(self, "", "region", "weights", (double)now->weights_bytes);
    point(self, "", "region", "kv", (double)now->kv_bytes);
    point(self, "", "region", "scratch", (double)now->scratch_bytes);
    begin_metric(self, "berth:http_requests_total", "counter",
                 "Replies by status; 499 was not taken.");
    for (unsigned code = 0; code < STATUS_CODES; code++)
        if (counted->replies[code] > 0) {
            snprintf(digits, sizeof digits, "%u", code);
            point(self, "", "status", digits, (double)counted->replies[code]);
        }
}

/* SGLang has a series for each kind of step. Any of Berth's may hold prefill and decode. */
static void write_balancedness(scrape *self, const server_stats *counted) {
    begin_metric(self, "sglang:eplb_balancedness", "summary",
                 "The recent balancedness, at each step.");
    point(self, "_sum", "forward_mode", "mixed", counted->balancedness_sum);
    point(self, "_count", "forward_mode", "mixed", (double)counted->steps);
}

static void write_histogram(scrape *self, const char *name, const histogram *values, double least,
                            const char *help) {
    begin_metric(self, name, "histogram", help);
    uint64_t count = 0;
    for (size_t i = 0; i <= HISTOGRAM_BUCKETS; i++) {
        char upper[32] = "+Inf";
        if (i < HISTOGRAM_BUCKETS)
            snprintf(upper, sizeof upper, "%.10g", histogram_bound(least, i));
        count += values->counts[i];
        point(self, "_bucket", "le", upper, (double)count);
    }
    point(self, "_sum", NULL, NULL, values->sum);
    point(self, "_count", NULL, NULL, (double)count);
}

static berth_status serve_metrics(http_request *request, berth_error *error) {
    (void)error;
    server_state *state = http_state(request);
    server_stats *counted = &state->stats;
    berth_report now = service_report(&state->served);
    stats_count_steps(counted, &now);
    scrape page = {.model = state->served.name};
    write_numbers(&page, request, &now);
    write_labelled(&page, state, &now);
    write_balancedness(&page, counted);
    write_histogram(&page, "vllm:time_to_first_token_seconds", &counted->first_token, LEAST_SECONDS,
                    "From a request's arrival to its first token.");
    write_histogram(&page, "vllm:request_time_per_output_token_seconds", &counted->per_token,
                    LEAST_SECONDS, "A request's mean time between tokens.");
    write_histogram(&page, "vllm:e2e_request_latency_seconds", &counted->whole, LEAST_SECONDS,
                    "From a request's arrival to its end.");
    write_histogram(&page, "vllm:request_prompt_tokens", &counted->prompt_length, LEAST_TOKENS,
                    "Tokens in a prompt.");
    write_histogram(&page, "vllm:request_generation_tokens", &counted->output_length, LEAST_TOKENS,
                    "Tokens sampled for a prompt.");
    http_reply(request, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &page.text);
    return BERTH_OK;
}

const route metrics_routes[] = {
    {GET, "/metrics", serve_metrics, "Prometheus metrics", .lane = LANE_INSTANT},
    {0},
};
