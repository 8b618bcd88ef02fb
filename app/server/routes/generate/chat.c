/* OpenAI's /v1/chat/completions. */
#include "app/server/routes/generate/chat.h"

#include <inttypes.h>

#include "app/server/routes/generate/finish_reason.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/logprobs.h"
#include "app/server/routes/generate/meta_info.h"
#include "app/server/routes/generate/parse.h"
#include "app/server/routes/generate/reply.h"
#include "app/server/routes/generate/rollout.h"
#include "app/server/routes/tables.h"
#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"

enum {
    ANSWER_BYTES = 512
}; /* that the parser of tool calls takes for each choice, before its text */

/* Leaves the call's function open. */
static void open_call(buffer *out, const choice_delta *delta, size_t index, const char *name) {
    emit_comma(out);
    buffer_append_text(out, "{");
    if (name)
        buffer_format(out, "\"id\":\"call_%016" PRIx64 "\",\"type\":\"function\"",
                      random_at(random_at(delta->job->nonce, delta->index), index));
    if (delta->job->streamed)
        member_count(out, "index", index);
    buffer_append_text(out, ",\"function\":{");
    if (name)
        member_text(out, "name", name);
}

static void write_whole_calls(buffer *out, const choice_delta *delta, const berth_answer *answer) {
    for (size_t i = 0; i < answer->call_count; i++) {
        open_call(out, delta, i, answer->calls[i].name);
        member_text(out, "arguments", answer->calls[i].arguments);
        buffer_append_text(out, "}}");
    }
}

static void write_call_deltas(buffer *out, const choice_delta *delta, const berth_answer *answer) {
    choice *written = delta->written;
    for (size_t i = written->calls; i < answer->streamed_count; i++) {
        const berth_streamed_call *call = &answer->streamed[i];
        if (call->arguments_length > written->arguments) {
            open_call(out, delta, i, written->arguments == 0 ? call->name : NULL);
            emit_key(out, "arguments");
            emit_string(out, call->arguments + written->arguments,
                        call->arguments_length - written->arguments);
            buffer_append_text(out, "}}");
        }
        written->calls += call->ended;
        written->arguments = call->ended ? 0 : call->arguments_length;
    }
}

static void write_calls(buffer *out, const choice_delta *delta, const berth_answer *answer) {
    size_t before = out->length;
    emit_key(out, "tool_calls");
    buffer_append_text(out, "[");
    size_t empty = out->length;
    (delta->job->streamed ? write_call_deltas : write_whole_calls)(out, delta, answer);
    if (out->length == empty)
        buffer_truncate(out, before);
    else
        buffer_append_text(out, "]");
}

static void write_message(buffer *out, const choice_delta *delta, const berth_answer *answer) {
    static const char *const reasoning_keys[] = {"reasoning" /* vLLM */,
                                                 "reasoning_content" /* SGLang */};
    choice *written = delta->written;
    size_t reasoning =
        delta->task->output.reasoning ? answer->reasoning_length - written->reasoning : 0;
    size_t content = answer->content_length - written->content;
    emit_key(out, delta->job->streamed ? "delta" : "message");
    buffer_append_text(out, "{");
    if (delta->first)
        member_text(out, "role", "assistant");
    for (size_t i = 0; i < COUNT_OF(reasoning_keys) && reasoning > 0; i++) {
        emit_key(out, reasoning_keys[i]);
        emit_string(out, answer->reasoning + written->reasoning, reasoning);
    }
    if (content > 0 || (delta->first && answer->call_count == 0)) {
        emit_key(out, "content");
        emit_string(out, answer->content + written->content, content);
    } else if (delta->first) {
        member_text(out, "content", NULL);
    }
    write_calls(out, delta, answer);
    buffer_append_text(out, "}");
    written->reasoning = answer->reasoning_length;
    written->content = answer->content_length;
}

berth_status chat_read_answer(const choice_delta *delta, berth_answer *answer, berth_error *error) {
    size_t parsed = delta->written->text;
    *answer = (berth_answer){.size = sizeof *answer};
    /* The parser keeps the text twice: while it holds it back, and as what it turned out to be. */
    if (!delta_may_keep(delta, 2 * (delta->sample.text_length - parsed)))
        return fail(error, delta->job->write_error.status, "%s", delta->job->write_error.message);
    TRY(berth_parser_feed(delta->job->parser, delta->index, delta->sample.text + parsed,
                          delta->sample.text_length - parsed, delta->last, answer, error));
    if (delta->task->output.parallel_calls)
        return BERTH_OK;
    answer->call_count = size_min(answer->call_count, 1);
    for (size_t i = 0; i < answer->streamed_count; i++)
        if (answer->streamed[i].whole)
            answer->streamed_count = i + 1;
    return BERTH_OK;
}

static berth_status write_chat(buffer *out, const choice_delta *delta, berth_error *error) {
    const output_options *wanted = &delta->task->output;
    berth_answer answer;
    TRY(chat_read_answer(delta, &answer, error));
    member_count(out, "index", delta->index);
    write_message(out, delta, &answer);
    member_chat_logprobs(out, delta);
    member_finish(out, delta, answer.call_count > 0 ? "tool_calls" : "stop");
    member_rollout(out, delta);
    /* SGLang's clients look for these in the choice. */
    if (wanted->prompt_ids_in_choice && delta->first)
        member_ids(out, "prompt_token_ids", delta->task->prompt.tokens, delta->task->prompt.count);
    if (wanted->meta_info && delta->last)
        member_meta_info(out, delta);
    return BERTH_OK;
}

static const reply_format chat_format = {.id_prefix = "chatcmpl-",
                                         .id_key = "id",
                                         .object = "chat.completion",
                                         .chunk_object = "chat.completion.chunk",
                                         .prompt_beside_choices = true,
                                         .opens_with_role = true,
                                         .write = write_chat};

/* A trainer that keeps a conversation's tokens sends them, so that none is encoded another way. */
static berth_status read_prompt(job_prompt *prompt, const generate_params *params,
                                http_request *request, berth_error *error) {
    json_object *tokens = json_member(http_body_json(request), "input_ids");
    if (!tokens)
        return prompt_render(prompt, request, params_encoding(params), error);
    TRY(prompt_check_template(request, error)); /* it would still choose the answer's parser */
    TRY(prompt_read(prompt, request, tokens, "input_ids", AS_TOKENS, params_encoding(params),
                    error));
    return prompt_decode(prompt, request, error);
}

berth_status chat_submit(http_request *request, const generate_params *params,
                         const reply_format *format, job **created, berth_error *error) {
    json_object *body = http_body_json(request);
    TRY(reply_begin(request, format, 0, params->output.streamed, created, error));
    job *work = *created;
    job_prompt *prompt = &work->tasks[0].prompt;
    TRY(read_prompt(prompt, params, request, error));

    /* The parser does not read the messages, and they are most of the text. */
    json_object_object_del(body, "messages");
    json_object_object_del(body, "input_ids");
    const char *json = NULL;
    size_t length = 0;
    TRY(prompt_serialize_chat(request, &json, &length, error));
    size_t tools = json_member(body, "tools") ? json_tree_bytes(json, length) : 0;
    TRY(reservation_add(&work->queued, tools + params->sampling.n * ANSWER_BYTES, error));
    TRY(berth_parser_open(work->served->chat, json, length, prompt->text, prompt->length,
                          params->sampling.n, &work->parser, error));
    TRY(berth_parser_expect(work->parser, params->sampling.structured_outputs, error));
    char *constraint = NULL;
    TRY(berth_chat_constraint(work->served->chat, json, length, prompt->text, prompt->length,
                              params->sampling.structured_outputs, &constraint, error));
    generate_params constrained = *params;
    constrained.sampling.structured_outputs = constraint;
    berth_status status = job_submit(work, request, &work->tasks[0], &constrained, error);
    berth_free(constraint);
    return status;
}

static berth_status handle_chat(http_request *request, berth_error *error) {
    generate_params params;
    job *work = NULL;
    berth_status status = params_read(&params, request, CHAT, http_body_json(request), error);
    if (status == BERTH_OK)
        status = chat_submit(request, &params, &chat_format, &work, error);
    params_free(&params);
    return status;
}

const route chat_routes[] = {
    {POST, "/v1/chat/completions", handle_chat, .summary = "Chat, with tools and reasoning"},
    {0},
};
