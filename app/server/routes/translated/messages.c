/* Anthropic's /v1/messages and /v1/messages/count_tokens. */
#include <stdlib.h>

#include "app/common/output.h"
#include "app/server/routes/dialects.h"
#include "app/server/routes/generate/chat.h"
#include "app/server/routes/generate/finish_reason.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/parse.h"
#include "app/server/routes/tables.h"
#include "app/server/routes/translated/blocks.h"
#include "app/server/routes/translated/messages_request.h"
#include "base/error.h"

typedef struct message_state {
    block_list list;
    size_t max_tokens; /* as the client gave it */
} message_state;

/* ---- Content blocks ------------------------------------------------------------------------ */

/* Clients send a signature back and don't read it, but some drop thinking that has none. */
#define SIGNATURE "unsigned"

static void member_input(const block_writer *writer, const block *call) {
    const char *arguments = writer->answer.streamed[call->call].arguments;
    emit_key(writer->out, "input");
    if (delta_fits(writer->delta, writer->out->length + call->end))
        buffer_append_text(writer->out, call->end > 0 ? arguments : "{}");
}

/* A block that has just begun is empty. */
static void write_block(const block_writer *writer, const block *which) {
    buffer *out = writer->out;
    buffer_append_text(out, "{");
    switch (which->kind) {
    case BLOCK_REASONING:
        member_text(out, "type", "thinking");
        member_block_text(writer, "thinking", which, which->start);
        member_text(out, "signature", which->end > which->start ? SIGNATURE : "");
        break;
    case BLOCK_TEXT:
        member_text(out, "type", "text");
        member_block_text(writer, "text", which, which->start);
        break;
    case BLOCK_CALL:
        member_text(out, "type", "tool_use");
        member_call_id(writer, "id", "toolu_", which);
        member_text(out, "name", writer->answer.streamed[which->call].name);
        member_input(writer, which);
        break;
    }
    buffer_append_text(out, "}");
}

static void begin_block_event(buffer *out, const char *name, const block *which) {
    event_begin(out, name);
    member_count(out, "index", which->index);
}

static void send_start(const block_writer *writer, const block *begun) {
    begin_block_event(writer->out, "content_block_start", begun);
    emit_key(writer->out, "content_block");
    write_block(writer, begun);
    event_end(writer->out);
}

static void send_delta(const block_writer *writer, const block *grown, size_t start) {
    static const struct {
        const char *type, *key;
    } names[] = {[BLOCK_REASONING] = {"thinking_delta", "thinking"},
                 [BLOCK_TEXT] = {"text_delta", "text"},
                 [BLOCK_CALL] = {"input_json_delta", "partial_json"}};
    buffer *out = writer->out;
    begin_block_event(out, "content_block_delta", grown);
    buffer_append_text(out, ",\"delta\":{");
    member_text(out, "type", names[grown->kind].type);
    member_block_text(writer, names[grown->kind].key, grown, start);
    buffer_append_text(out, "}");
    event_end(out);
}

static void send_stop(const block_writer *writer, const block *ended) {
    buffer *out = writer->out;
    if (ended->kind == BLOCK_REASONING) {
        begin_block_event(out, "content_block_delta", ended);
        buffer_append_text(
            out, ",\"delta\":{\"type\":\"signature_delta\",\"signature\":\"" SIGNATURE "\"}");
        event_end(out);
    }
    begin_block_event(out, "content_block_stop", ended);
    event_end(out);
}

/* ---- The message --------------------------------------------------------------------------- */

static const char *stop_reason(const block_writer *writer) {
    const message_state *state = writer->delta->job->format_state;
    const berth_sample *sample = &writer->delta->sample;
    if (sample->finish == BERTH_LENGTH)
        return sample->token_count < state->max_tokens ? "model_context_window_exceeded"
                                                       : "max_tokens";
    /* This tells a client to send the answer back as a prefill, which does continue it. */
    if (sample->finish == BERTH_ABORTED)
        return "pause_turn";
    if (writer->answer.call_count > 0)
        return "tool_use";
    return sample->stop_string >= 0 ? "stop_sequence" : "end_turn";
}

static void member_ending(const block_writer *writer) {
    member_text(writer->out, "stop_reason", stop_reason(writer));
    if (writer->delta->sample.stop_string >= 0)
        member_stop(writer->out, "stop_sequence", writer->delta);
    else
        member_text(writer->out, "stop_sequence", NULL);
}

/* Here input_tokens leaves out what came from the cache. */
static void member_usage(buffer *out, const choice_delta *delta, size_t output) {
    size_t cached = delta->reply.cached_tokens;
    buffer_append_text(out, ",\"usage\":{");
    member_count(out, "input_tokens", delta->task->prompt.count - cached);
    member_count(out, "cache_read_input_tokens", cached);
    member_count(out, "cache_creation_input_tokens", 0);
    member_count(out, "output_tokens", output);
    buffer_append_text(out, "}");
}

static void member_identity(buffer *out, const choice_delta *delta) {
    member_text(out, "id", delta->task->id);
    member_text(out, "type", "message");
    member_text(out, "role", "assistant");
    member_text(out, "model", delta->job->served->name);
}

static void member_totals(const block_writer *writer) {
    const choice_delta *delta = writer->delta;
    member_usage(writer->out, delta, delta->sample.token_count);
    member_episode(writer, delta->task->output.logprobs != NOT_ASKED);
}

static block_writer writer_for(buffer *out, const choice_delta *delta) {
    message_state *state = delta->job->format_state;
    return (block_writer){.out = out, .delta = delta, .list = &state->list};
}

static berth_status write_message(buffer *out, const choice_delta *delta, berth_error *error) {
    block_writer writer = writer_for(out, delta);
    TRY(blocks_advance(&writer, NULL, error));
    member_identity(out, delta);
    buffer_append_text(out, ",\"content\":[");
    for (size_t i = 0; i < block_count(writer.list); i++) {
        emit_comma(out);
        write_block(&writer, block_at(writer.list, i));
    }
    buffer_append_text(out, "]");
    member_ending(&writer);
    member_totals(&writer);
    return BERTH_OK;
}

static berth_status write_events(buffer *out, const choice_delta *delta, berth_error *error) {
    static const block_events events = {send_start, send_delta, send_stop};
    if (delta->first) {
        event_begin(out, "message_start");
        buffer_append_text(out, ",\"message\":{");
        member_identity(out, delta);
        buffer_append_text(out, ",\"content\":[],\"stop_reason\":null,\"stop_sequence\":null");
        member_usage(out, delta, 0);
        buffer_append_text(out, "}");
        event_end(out);
    }
    block_writer writer = writer_for(out, delta);
    TRY(blocks_advance(&writer, &events, error));
    if (!delta->last)
        return BERTH_OK;
    event_begin(out, "message_delta");
    buffer_append_text(out, ",\"delta\":{");
    member_ending(&writer);
    buffer_append_text(out, "}");
    member_totals(&writer);
    event_end(out);
    event_begin(out, "message_stop");
    event_end(out);
    return BERTH_OK;
}

static void release(void *state) {
    message_state *self = state;
    buffer_free(&self->list.blocks);
    free(self);
}

static const reply_format message_format = {
    .id_prefix = "msg_", .write = write_message, .write_events = write_events, .release = release};

/* ---- The routes ---------------------------------------------------------------------------- */

static berth_status submit(http_request *request, generate_params *params, berth_error *error) {
    /* Clients give a large max_tokens whatever the prompt, since Anthropic cuts it to fit. */
    params->cuts_length = true;
    job *work = NULL;
    TRY(chat_submit(request, params, &message_format, &work, error));
    message_state *state = work->format_state = calloc(1, sizeof *state);
    if (!state)
        return fail_memory(error, "the request");
    state->max_tokens = params->sampling.max_tokens;
    return BERTH_OK;
}

static berth_status count(http_request *request, generate_params *params, berth_error *error) {
    job_prompt prompt = {0};
    prompt_encoding how = {.add_special = params->add_special, .kept_tokens = SIZE_MAX};
    berth_status status = prompt_render(&prompt, request, how, error);
    size_t tokens = prompt.count;
    prompt_free(&prompt);
    TRY(status);
    json_object *reply = json_object_new_object();
    put_size(reply, "input_tokens", tokens);
    return http_reply_json(request, reply);
}

typedef berth_status chat_action(http_request *request, generate_params *params,
                                 berth_error *error);

static berth_status as_chat(http_request *request, chat_action *act, berth_error *error) {
    TRY(messages_translate(request, error));
    generate_params params;
    berth_status status = params_read(&params, request, CHAT, http_body_json(request), error);
    if (status == BERTH_OK)
        status = act(request, &params, error);
    params_free(&params);
    return status;
}

static berth_status handle_messages(http_request *request, berth_error *error) {
    return as_chat(request, submit, error);
}

static berth_status handle_count(http_request *request, berth_error *error) {
    return as_chat(request, count, error);
}

const route messages_routes[] = {
    {POST, "/v1/messages", handle_messages, "Chat as Anthropic does",
     .format_error = anthropic_error},
    {POST, "/v1/messages/count_tokens", handle_count, "The length of its prompt",
     .format_error = anthropic_error},
    {0},
};
