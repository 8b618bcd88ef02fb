#include "app/server/routes/translated/blocks.h"

#include <inttypes.h>
#include <string.h>

#include "app/server/routes/generate/chat.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/logprobs.h"
#include "app/server/routes/generate/meta_info.h"
#include "app/server/routes/generate/rollout.h"
#include "app/server/routes/generate/versions.h"
#include "base/error.h"
#include "base/random.h"

size_t block_count(const block_list *list) {
    return list->blocks.length / sizeof(block);
}

block *block_at(const block_list *list, size_t index) {
    return (block *)list->blocks.data + index;
}

static block *latest(const block_list *list) {
    return block_count(list) > 0 ? block_at(list, block_count(list) - 1) : NULL;
}

static const char *source_of(const berth_answer *answer, const block *which) {
    return which->kind == BLOCK_CALL   ? answer->streamed[which->call].arguments
           : which->kind == BLOCK_TEXT ? answer->content
                                       : answer->reasoning;
}

/* Extends the latest block over all that its source has by now. */
static void grow(const block_writer *writer, const block_events *events) {
    block_list *list = writer->list;
    block *open = latest(list);
    if (!open)
        return;
    size_t start = open->end;
    if (open->kind == BLOCK_REASONING)
        open->end = list->reasoning = writer->answer.reasoning_length;
    else if (open->kind == BLOCK_TEXT)
        open->end = list->content = writer->answer.content_length;
    else
        open->end += strlen(source_of(&writer->answer, open) + start);
    if (events && open->end > start)
        events->grow(writer, open, start);
}

static berth_status begin(const block_writer *writer, const block_events *events, block next,
                          berth_error *error) {
    block_list *list = writer->list;
    TRY(reservation_add(&writer->delta->job->kept, 2 * sizeof next, error));
    if (!buffer_reserve(&list->blocks, sizeof next))
        return fail_memory(error, "the reply");
    next.index = block_count(list);
    next.end = next.start;
    buffer_append(&list->blocks, &next, sizeof next);
    if (events && next.index > 0)
        events->end(writer, block_at(list, next.index - 1));
    if (events)
        events->begin(writer, &next);
    grow(writer, events);
    return BERTH_OK;
}

berth_status blocks_advance(block_writer *writer, const block_events *events, berth_error *error) {
    const choice_delta *delta = writer->delta;
    const berth_answer *answer = &writer->answer;
    block_list *list = writer->list;
    TRY(chat_read_answer(delta, &writer->answer, error));
    grow(writer, events);
    /* The latest call's arguments may go on, so other text waits for another call, or the end. */
    if (list->calls > 0 && list->calls == answer->streamed_count && !delta->last)
        return BERTH_OK;
    if (delta->task->output.reasoning && list->reasoning < answer->reasoning_length)
        TRY(begin(writer, events, (block){BLOCK_REASONING, .start = list->reasoning}, error));
    bool is_empty = delta->last && block_count(list) == 0 && answer->call_count == 0;
    if (list->content < answer->content_length || is_empty)
        TRY(begin(writer, events, (block){BLOCK_TEXT, .start = list->content}, error));
    for (; list->calls < answer->streamed_count; list->calls++)
        if (events || answer->streamed[list->calls].whole)
            TRY(begin(writer, events, (block){BLOCK_CALL, .call = list->calls}, error));
    if (events && delta->last)
        events->end(writer, latest(list));
    return BERTH_OK;
}

bool block_was_cut(const block_writer *writer, const block *which) {
    if (which->kind == BLOCK_CALL && !writer->answer.streamed[which->call].whole)
        return true;
    return writer->delta->last && writer->delta->sample.finish != BERTH_STOPPED &&
           which->index + 1 == block_count(writer->list);
}

void member_block_text(const block_writer *writer, const char *key, const block *which,
                       size_t start) {
    size_t length = which->end - start;
    if (!delta_fits(writer->delta, writer->out->length + length))
        return;
    emit_key(writer->out, key);
    emit_string(writer->out, length > 0 ? source_of(&writer->answer, which) + start : "", length);
}

void member_call_id(const block_writer *writer, const char *key, const char *prefix,
                    const block *call) {
    emit_key(writer->out, key);
    buffer_format(writer->out, "\"%s%016" PRIx64 "\"", prefix,
                  random_at(random_at(writer->delta->job->nonce, 0), call->call));
}

void member_episode(const block_writer *writer, bool with_logprobs) {
    buffer *out = writer->out;
    const task *owner = writer->delta->task;
    /* A stream has sent none of this yet, so all of it is new. */
    choice unwritten = {0};
    choice_delta whole = *writer->delta;
    whole.written = &unwritten;
    member_prompt(out, &whole);
    if (owner->output.prompt_ids_in_choice && !owner->output.prompt_token_ids)
        member_ids(out, "prompt_token_ids", owner->prompt.tokens, owner->prompt.count);
    member_rollout(out, &whole);
    member_extension(out, &whole);
    if (with_logprobs)
        member_chat_logprobs(out, &whole);
    if (owner->output.meta_info)
        member_meta_info(out, writer->delta);
    member_versions(out, &whole);
}

void event_begin(buffer *out, const char *name) {
    buffer_format(out, "event: %s\ndata: {\"type\":\"%s\"", name, name);
}

void event_end(buffer *out) {
    buffer_append_text(out, "}\n\n");
}
