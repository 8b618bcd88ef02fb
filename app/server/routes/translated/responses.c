/* OpenAI's /v1/responses, with no stored state. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "app/common/output.h"
#include "app/server/routes/generate/chat.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/logprobs.h"
#include "app/server/routes/generate/parse.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/translated/blocks.h"
#include "app/server/routes/translated/responses_echo.h"
#include "app/server/routes/translated/responses_request.h"
#include "base/error.h"
#include "base/random.h"

typedef struct response_state {
    block_list list;
    buffer echo;
    size_t sequence;                      /* the number of the next event */
    bool text_logprobs, episode_logprobs; /* where the client wants them */
    size_t scored;                        /* the tokens whose logprobs a text's deltas have had */
} response_state;

static response_state *state_of(const block_writer *writer) {
    return writer->delta->job->format_state;
}

/* ---- Output items -------------------------------------------------------------------------- */

static const struct {
    const char *type, *id_prefix;
    const char *part;                    /* the type of its one content part, or NULL */
    const char *delta, *done, *done_key; /* its text's events */
} item_names[] = {
    [BLOCK_REASONING] = {"reasoning", "rs_", "reasoning_text", "response.reasoning_text.delta",
                         "response.reasoning_text.done", "text"},
    [BLOCK_TEXT] = {"message", "msg_", "output_text", "response.output_text.delta",
                    "response.output_text.done", "text"},
    [BLOCK_CALL] = {"function_call", "fc_", NULL, "response.function_call_arguments.delta",
                    "response.function_call_arguments.done", "arguments"},
};

static void member_item_id(const block_writer *writer, const char *key, const block *item) {
    emit_key(writer->out, key);
    buffer_format(writer->out, "\"%s%016" PRIx64 "\"", item_names[item->kind].id_prefix,
                  random_at(random_at(writer->delta->job->nonce, 1), item->index));
}

/* A token may span reasoning, markup and text, so as in vLLM the first message has them all. */
static void member_text_logprobs(const block_writer *writer, const block *item, size_t start) {
    if (item->kind != BLOCK_TEXT)
        return;
    emit_key(writer->out, "logprobs");
    if (state_of(writer)->text_logprobs && item->start == 0 && item->end > 0)
        emit_chat_logprobs(writer->out, writer->delta, start);
    else
        buffer_append_text(writer->out, "[]");
}

static void write_part(const block_writer *writer, const block *item) {
    buffer *out = writer->out;
    buffer_append_text(out, "{");
    member_text(out, "type", item_names[item->kind].part);
    member_block_text(writer, "text", item, item->start);
    if (item->kind == BLOCK_TEXT)
        buffer_append_text(out, ",\"annotations\":[]");
    member_text_logprobs(writer, item, 0);
    buffer_append_text(out, "}");
}

static void write_item(const block_writer *writer, const block *item, bool ended) {
    buffer *out = writer->out;
    buffer_append_text(out, "{");
    member_item_id(writer, "id", item);
    member_text(out, "type", item_names[item->kind].type);
    member_text(out, "status",
                !ended                        ? "in_progress"
                : block_was_cut(writer, item) ? "incomplete"
                                              : "completed");
    if (item->kind == BLOCK_CALL) {
        member_call_id(writer, "call_id", "call_", item);
        member_text(out, "name", writer->answer.streamed[item->call].name);
        member_block_text(writer, "arguments", item, 0);
    } else {
        buffer_append_text(out, item->kind == BLOCK_TEXT ? ",\"role\":\"assistant\""
                                                         : ",\"summary\":[]");
        buffer_append_text(out, ",\"content\":[");
        if (ended)
            write_part(writer, item);
        buffer_append_text(out, "]");
    }
    buffer_append_text(out, "}");
}

/* ---- The response -------------------------------------------------------------------------- */

/* The tokens up to the one in which the reasoning ends. */
static size_t reasoning_tokens(const block_writer *writer) {
    const berth_sample *sample = &writer->delta->sample;
    const berth_answer *answer = &writer->answer;
    if (answer->reasoning_length == 0)
        return 0;
    const char *found =
        memmem(sample->text, sample->text_length, answer->reasoning, answer->reasoning_length);
    size_t end = (found ? (size_t)(found - sample->text) : 0) + answer->reasoning_length, count = 0;
    const berth_tokenizer *tokenizer = writer->delta->job->served->tokenizer;
    for (size_t bytes = 0; bytes < end && count < sample->token_count; count++)
        bytes += berth_token_bytes(tokenizer, sample->tokens[count], NULL, 0);
    return count;
}

static void member_usage(const block_writer *writer) {
    buffer *out = writer->out;
    size_t input = writer->delta->task->prompt.count, output = writer->delta->sample.token_count;
    buffer_append_text(out, ",\"usage\":{");
    member_count(out, "input_tokens", input);
    buffer_append_text(out, ",\"input_tokens_details\":{");
    member_count(out, "cached_tokens", writer->delta->reply.cached_tokens);
    member_count(out, "cache_write_tokens", 0);
    buffer_append_text(out, "}");
    member_count(out, "output_tokens", output);
    buffer_append_text(out, ",\"output_tokens_details\":{");
    member_count(out, "reasoning_tokens", reasoning_tokens(writer));
    buffer_append_text(out, "}");
    member_count(out, "total_tokens", input + output);
    buffer_append_text(out, "}");
}

/* What a response has from its start. */
static void member_head(const block_writer *writer, const char *status) {
    buffer *out = writer->out;
    const choice_delta *delta = writer->delta;
    const buffer *echo = &state_of(writer)->echo;
    member_text(out, "id", delta->task->id);
    member_text(out, "object", "response");
    member_count(out, "created_at", (size_t)delta->job->created);
    member_text(out, "model", delta->job->served->name);
    member_text(out, "status", status);
    buffer_append_text(out, ",\"error\":null,\"store\":false,\"truncation\":\"disabled\"");
    if (delta_fits(delta, out->length + echo->length))
        buffer_append(out, echo->data, echo->length);
}

static void member_response(const block_writer *writer) {
    buffer *out = writer->out;
    berth_finish finish = writer->delta->sample.finish;
    member_head(writer, finish == BERTH_STOPPED  ? "completed"
                        : finish == BERTH_LENGTH ? "incomplete"
                                                 : "cancelled");
    emit_key(out, "incomplete_details");
    buffer_append_text(out, finish == BERTH_LENGTH ? "{\"reason\":\"max_output_tokens\"}" : "null");
    buffer_append_text(out, ",\"output\":[");
    for (size_t i = 0; i < block_count(writer->list); i++) {
        emit_comma(out);
        write_item(writer, block_at(writer->list, i), true);
    }
    buffer_append_text(out, "]");
    member_usage(writer);
    member_episode(writer, state_of(writer)->episode_logprobs);
}

static block_writer writer_for(buffer *out, const choice_delta *delta) {
    response_state *state = delta->job->format_state;
    return (block_writer){.out = out, .delta = delta, .list = &state->list};
}

static berth_status write_response(buffer *out, const choice_delta *delta, berth_error *error) {
    block_writer writer = writer_for(out, delta);
    TRY(blocks_advance(&writer, NULL, error));
    member_response(&writer);
    return BERTH_OK;
}

/* ---- Events -------------------------------------------------------------------------------- */

static void begin_event(const block_writer *writer, const char *name) {
    event_begin(writer->out, name);
    member_count(writer->out, "sequence_number", state_of(writer)->sequence++);
}

static void send_item(const block_writer *writer, const block *item, bool ended) {
    begin_event(writer, ended ? "response.output_item.done" : "response.output_item.added");
    member_count(writer->out, "output_index", item->index);
    emit_key(writer->out, "item");
    write_item(writer, item, ended);
    event_end(writer->out);
}

/* An event about what is inside an item. */
static void begin_inner_event(const block_writer *writer, const char *name, const block *item) {
    begin_event(writer, name);
    member_item_id(writer, "item_id", item);
    member_count(writer->out, "output_index", item->index);
    if (item_names[item->kind].part)
        member_count(writer->out, "content_index", 0);
}

static void send_part(const block_writer *writer, const char *name, const block *item) {
    if (!item_names[item->kind].part)
        return;
    begin_inner_event(writer, name, item);
    emit_key(writer->out, "part");
    write_part(writer, item);
    event_end(writer->out);
}

static void send_added(const block_writer *writer, const block *item) {
    send_item(writer, item, false);
    send_part(writer, "response.content_part.added", item);
}

static void send_delta(const block_writer *writer, const block *item, size_t start) {
    response_state *state = state_of(writer);
    begin_inner_event(writer, item_names[item->kind].delta, item);
    member_block_text(writer, "delta", item, start);
    member_text_logprobs(writer, item, state->scored);
    if (item->kind == BLOCK_TEXT)
        state->scored = writer->delta->sample.token_count;
    event_end(writer->out);
}

static void send_done(const block_writer *writer, const block *item) {
    begin_inner_event(writer, item_names[item->kind].done, item);
    member_block_text(writer, item_names[item->kind].done_key, item, item->start);
    member_text_logprobs(writer, item, 0);
    if (item->kind == BLOCK_CALL)
        member_text(writer->out, "name", writer->answer.streamed[item->call].name);
    event_end(writer->out);
    send_part(writer, "response.content_part.done", item);
    send_item(writer, item, true);
}

static void send_opening(const block_writer *writer, const char *name) {
    begin_event(writer, name);
    buffer_append_text(writer->out, ",\"response\":{");
    member_head(writer, "in_progress");
    buffer_append_text(writer->out, ",\"incomplete_details\":null,\"output\":[],\"usage\":null}");
    event_end(writer->out);
}

static berth_status write_events(buffer *out, const choice_delta *delta, berth_error *error) {
    static const block_events events = {send_added, send_delta, send_done};
    block_writer writer = writer_for(out, delta);
    if (delta->first) {
        send_opening(&writer, "response.created");
        send_opening(&writer, "response.in_progress");
    }
    TRY(blocks_advance(&writer, &events, error));
    if (!delta->last)
        return BERTH_OK;
    begin_event(&writer, delta->sample.finish == BERTH_STOPPED ? "response.completed"
                                                               : "response.incomplete");
    buffer_append_text(out, ",\"response\":{");
    member_response(&writer);
    buffer_append_text(out, "}");
    event_end(out);
    return BERTH_OK;
}

/* OpenAI's client raises for the member `error`, and its type of the event has `message`. */
static void complete_error(const job *work, json_object *event) {
    const response_state *state = work->format_state;
    json_object *message = json_member(json_member(event, "error"), "message");
    put_text(event, "type", "error");
    put_text(event, "message", json_object_get_string(message));
    put_size(event, "sequence_number", state->sequence);
}

/* ---- The route ----------------------------------------------------------------------------- */

static void release(void *state) {
    response_state *self = state;
    buffer_free(&self->list.blocks);
    buffer_free(&self->echo);
    free(self);
}

static const reply_format response_format = {.id_prefix = "resp_",
                                             .write = write_response,
                                             .write_events = write_events,
                                             .complete_error = complete_error,
                                             .release = release};

static berth_status read_request(response_state *state, generate_params *params,
                                 http_request *request, berth_error *error) {
    json_object *body = http_body_json(request);
    json_reader reader = {.source = "the request", .error = error};
    state->text_logprobs = responses_wants_text_logprobs(body);
    state->episode_logprobs = reader_boolean(&reader, body, "logprobs", false);
    TRY(reader.status);
    TRY(responses_echo(&state->echo, request, error));
    TRY(responses_translate(request, error));
    if (state->text_logprobs)
        put_boolean(body, "logprobs", true);
    TRY(params_read(params, request, CHAT, body, error));
    state->text_logprobs &= params->output.logprobs != NOT_ASKED;
    return BERTH_OK;
}

static berth_status handle_responses(http_request *request, berth_error *error) {
    response_state *state = calloc(1, sizeof *state);
    if (!state)
        return fail_memory(error, "the request");
    generate_params params = {0};
    job *work = NULL;
    berth_status status = read_request(state, &params, request, error);
    if (status == BERTH_OK)
        status = chat_submit(request, &params, &response_format, &work, error);
    params_free(&params);
    if (status != BERTH_OK) {
        release(state);
        return status;
    }
    work->format_state = state;
    return reservation_add(&work->queued, state->echo.capacity, error);
}

const route responses_routes[] = {
    {POST, "/v1/responses", handle_responses, .summary = "Chat as OpenAI's Responses API does"},
    {0},
};
