#include "app/server/routes/generate/meta_info.h"

#include <math.h>

#include "app/server/routes/generate/finish_reason.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/rollout.h"
#include "app/server/routes/generate/token_text.h"
#include "app/server/routes/generate/versions.h"
#include "base/clock.h"

static void write_triple(buffer *out, const choice_delta *delta, int32_t token, float logprob) {
    emit_comma(out);
    buffer_append_text(out, "[");
    emit_float(out, logprob);
    emit_comma(out);
    emit_integer(out, token);
    emit_comma(out);
    if (delta->task->output.text_in_logprobs)
        emit_token(out, delta->job->served, token, false);
    else
        emit_text(out, NULL);
    buffer_append_text(out, "]");
}

/* Adds a position to two lists that have no brackets yet. */
static void list_position(buffer *logprobs, buffer *tops, const choice_delta *delta,
                          scored_token scored) {
    write_triple(logprobs, delta, scored.token, scored.logprob);
    if (delta->task->output.logprobs == 0)
        return;
    emit_comma(tops);
    buffer_append_text(tops, isnan(scored.logprob) ? "null" : "[");
    for (size_t i = 0; i < scored.top_count; i++)
        write_triple(tops, delta, scored.top[i].token, scored.top[i].value);
    buffer_append_text(tops, isnan(scored.logprob) ? "" : "]");
}

static void member_list(buffer *out, const char *key, const buffer *items) {
    emit_key(out, key);
    buffer_append_text(out, "[");
    buffer_append(out, items->data, items->length);
    buffer_append_text(out, "]");
    out->failed |= items->failed;
}

/* SGLang gives the first position that it lists no logprob, wherever the list starts. */
static void list_prompt(const buffer *out, const choice_delta *delta) {
    job *work = delta->job;
    const task *owner = delta->task;
    buffer *logprobs = &work->prompt_logprob_list, *tops = &work->prompt_top_list;
    reservation_subtract(&work->kept, logprobs->length + tops->length);
    buffer_free(logprobs);
    buffer_free(tops);
    size_t start = owner->output.prompt_start;
    for (size_t at = start; at < delta->reply.scored_tokens &&
                            delta_fits(delta, out->length + logprobs->length + tops->length);
         at++)
        list_position(logprobs, tops, delta,
                      at == start
                          ? (scored_token){.token = owner->prompt.tokens[at], .logprob = NAN}
                          : prompt_score(delta, at, owner->output.logprobs));
    if (!delta_may_keep(delta, logprobs->length + tops->length)) {
        buffer_free(logprobs);
        buffer_free(tops);
    }
    work->listed_task = delta->reply.scored_tokens > 0 ? owner : NULL;
}

static void write_input_logprobs(buffer *out, const choice_delta *delta) {
    const job *work = delta->job;
    if (work->listed_task != delta->task)
        list_prompt(out, delta);
    if (!delta_fits(delta,
                    out->length + work->prompt_logprob_list.length + work->prompt_top_list.length))
        return;
    member_list(out, "input_token_logprobs", &work->prompt_logprob_list);
    if (delta->task->output.logprobs > 0)
        member_list(out, "input_top_logprobs", &work->prompt_top_list);
}

static void write_output_logprobs(buffer *out, const choice_delta *delta) {
    choice *written = delta->written;
    size_t most = delta->task->output.logprobs;
    buffer *logprobs = &written->logprob_list, *tops = &written->top_list;
    while (written->listed < delta->sample.token_count &&
           delta_fits(delta, out->length + logprobs->length + tops->length))
        list_position(logprobs, tops, delta, output_score(delta, written->listed++, most));
    if (!delta_may_keep(delta, logprobs->length + tops->length - written->kept))
        return;
    written->kept = logprobs->length + tops->length;
    member_list(out, "output_token_logprobs", logprobs);
    member_count(out, "output_token_logprobs_length", written->listed);
    if (most > 0)
        member_list(out, "output_top_logprobs", tops);
}

static void write_mask(buffer *out, const choice_delta *delta) {
    member_mask(out, "output_token_sampling_mask", delta, 0);
    buffer_append_text(out, ",\"output_token_sampling_logprobs\":[");
    for (size_t at = 0; at < delta->sample.token_count; at++) {
        emit_comma(out);
        emit_float(out, delta->sample.logprobs[at]);
    }
    buffer_append_text(out, "]");
}

static void write_finish(buffer *out, const choice_delta *delta) {
    emit_key(out, "finish_reason");
    buffer_append_text(out, delta->last ? "{" : "null");
    if (delta->sample.finish == BERTH_STOPPED) {
        member_text(out, "type", "stop");
        member_stop(out, "matched", delta);
    } else if (delta->sample.finish == BERTH_LENGTH) {
        member_text(out, "type", "length");
        member_count(out, "length", delta->sample.token_count);
    } else if (delta->last) {
        member_text(out, "type", "abort");
        member_text(out, "message", "Aborted");
    }
    buffer_append_text(out, delta->last ? "}" : "");
}

void member_meta_info(buffer *out, const choice_delta *delta) {
    const output_options *wanted = &delta->task->output;
    bool own_route = !wanted->meta_info;
    emit_key(out, "meta_info");
    buffer_append_text(out, "{");
    member_text(out, "id", delta->task->id);
    write_finish(out, delta);
    member_count(out, "prompt_tokens", delta->task->prompt.count);
    member_count(out, "completion_tokens", delta->sample.token_count);
    member_count(out, "cached_tokens", delta->reply.cached_tokens);
    member_count(out, "num_retractions", delta->reply.preemptions);
    member_versions(out, delta);
    if (wanted->logprobs != NOT_ASKED) {
        write_input_logprobs(out, delta);
        write_output_logprobs(out, delta);
    }
    if (wanted->mask && own_route)
        write_mask(out, delta);
    member_packed_mask(out, delta);
    if (wanted->routing == ROUTING_RAW)
        member_routing(out, delta);
    if (delta->last) {
        emit_key(out, "e2e_latency");
        emit_float(out, (float)(clock_seconds() - delta->job->started));
    }
    buffer_append_text(out, "}");
}
