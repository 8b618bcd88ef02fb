#include "app/server/routes/generate/logprobs.h"

#include <math.h>
#include <string.h>

#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/token_text.h"
#include "base/sizes.h"

/* vLLM's stand-in for minus infinity, which JSON can't spell. */
static const float least_logprob = -9999;

static void emit_logprob(buffer *out, float logprob) {
    emit_float(out, logprob < least_logprob ? least_logprob : logprob);
}

/* ---- Completions: four lists, which begin with the prompt if it is echoed -------------------- */

static void write_top_map(buffer *out, const choice_delta *delta, scored_token scored) {
    const service *served = delta->job->served;
    bool as_ids = delta->task->output.tokens_as_ids;
    buffer_append_text(out, "{");
    emit_token(out, served, scored.token, as_ids);
    buffer_append_text(out, ":");
    emit_logprob(out, scored.logprob);
    for (const berth_token_value *top = scored.top; top < scored.top + scored.top_count; top++) {
        if (top->token == scored.token)
            continue;
        bool has_text = berth_token_bytes(served->tokenizer, top->token, NULL, 0) > 0;
        emit_comma(out);
        emit_token(out, served, top->token, as_ids || !has_text);
        buffer_append_text(out, ":");
        emit_logprob(out, top->value);
    }
    buffer_append_text(out, "}");
}

static scored_token listed_score(const choice_delta *delta, size_t echoed, size_t index) {
    size_t most = delta->task->output.logprobs;
    return index < echoed ? prompt_score(delta, index, most)
                          : output_score(delta, delta->written->tokens + index - echoed, most);
}

/* Moves `*at` past a token in the prompt's text, and returns the characters that it passed. The
 * tokenizer may have added the token or a space before it, or changed its text. */
static size_t pass_echoed_token(const choice_delta *delta, int32_t token, bool last, size_t *at,
                                buffer *out) {
    const job_prompt *prompt = &delta->task->prompt;
    size_t start = *at, left = prompt->length - start;
    if (left == 0)
        return 0;
    token_bytes piece;
    token_bytes_read(&piece, delta->job->served, token, out);
    size_t added = piece.count > 0 && piece.bytes[0] == ' ' && prompt->text[start] != ' ';
    size_t count = piece.count - added;
    bool present = count <= left && memcmp(prompt->text + start, piece.bytes + added, count) == 0;
    buffer_free(&piece.spare);
    if (last)
        *at = prompt->length;
    else if (present || !token_is_special(delta->job->served, token, out))
        *at += size_min(count, left);
    return count_characters(prompt->text + start, *at - start);
}

void member_completion_logprobs(buffer *out, const choice_delta *delta) {
    const output_options *wanted = &delta->task->output;
    if (wanted->logprobs == NOT_ASKED) {
        member_text(out, "logprobs", NULL);
        return;
    }
    size_t echoed = wanted->echo && delta->first ? delta->task->prompt.count : 0;
    size_t count = echoed + delta->sample.token_count - delta->written->tokens;
    const service *served = delta->job->served;
    size_t echoed_bytes = 0;
    buffer offsets = {0};
    buffer_append_text(out, ",\"logprobs\":{\"tokens\":[");
    for (size_t i = 0; i < count && delta_fits(delta, out->length); i++) {
        emit_comma(&offsets);
        emit_integer(&offsets, (int64_t)delta->written->characters);
        emit_comma(out);
        int32_t token = listed_score(delta, echoed, i).token;
        size_t characters = emit_token(out, served, token, wanted->tokens_as_ids);
        if (i < echoed)
            characters = pass_echoed_token(delta, token, i + 1 == echoed, &echoed_bytes, out);
        else if (!delta->task->keeps_special && token_is_special(served, token, out))
            characters = 0;
        delta->written->characters += characters;
    }
    buffer_append_text(out, "],\"text_offset\":[");
    buffer_append(out, offsets.data, offsets.length);
    out->failed |= offsets.failed;
    buffer_free(&offsets);
    buffer_append_text(out, "],\"token_logprobs\":[");
    for (size_t i = 0; i < count && delta_fits(delta, out->length); i++) {
        emit_comma(out);
        emit_logprob(out, listed_score(delta, echoed, i).logprob);
    }
    buffer_append_text(out, "],\"top_logprobs\":[");
    for (size_t i = 0; i < count && delta_fits(delta, out->length); i++) {
        scored_token scored = listed_score(delta, echoed, i);
        emit_comma(out);
        if (isnan(scored.logprob))
            emit_text(out, NULL);
        else
            write_top_map(out, delta, scored);
    }
    if (wanted->token_ranks) {
        buffer_append_text(out, "],\"token_ranks\":[");
        for (size_t i = 0; i < count && delta_fits(delta, out->length); i++) {
            uint32_t rank = listed_score(delta, echoed, i).rank;
            emit_comma(out);
            if (rank == 0)
                emit_text(out, NULL);
            else
                emit_integer(out, rank);
        }
    }
    buffer_append_text(out, "]}");
}

/* ---- Chat, and vLLM's route for tokens: an object for each token ----------------------------- */

/* Leaves the object open. */
static void open_entry(buffer *out, const choice_delta *delta, int32_t token, float logprob) {
    const service *served = delta->job->served;
    emit_comma(out);
    buffer_append_text(out, "{\"token\":");
    emit_token(out, served, token, delta->task->output.tokens_as_ids);
    emit_key(out, "logprob");
    emit_logprob(out, logprob);
    if (delta->task->output.tokens_as_ids) {
        member_text(out, "bytes", NULL);
        return;
    }
    token_bytes piece;
    token_bytes_read(&piece, served, token, out);
    buffer_append_text(out, ",\"bytes\":[");
    for (size_t i = 0; i < piece.count; i++) {
        emit_comma(out);
        emit_integer(out, (uint8_t)piece.bytes[i]);
    }
    buffer_append_text(out, "]");
    buffer_free(&piece.spare);
}

/* Each of these two writes the object for one position. */
typedef void position_writer(buffer *out, const choice_delta *delta, scored_token scored);

static void write_chat_position(buffer *out, const choice_delta *delta, scored_token scored) {
    open_entry(out, delta, scored.token, scored.logprob);
    buffer_append_text(out, ",\"top_logprobs\":[");
    /* As in vLLM, the tokens of logprob_token_ids follow the sampled one. */
    bool is_listed = delta->task->output.listed_tokens > 0;
    if (is_listed) {
        open_entry(out, delta, scored.token, scored.logprob);
        buffer_append_text(out, "}");
    }
    for (size_t i = 0; i < scored.top_count; i++) {
        if (is_listed && scored.top[i].token == scored.token)
            continue;
        open_entry(out, delta, scored.top[i].token, scored.top[i].value);
        buffer_append_text(out, "}");
    }
    buffer_append_text(out, "]}");
}

static void open_ranked_entry(buffer *out, const choice_delta *delta, int32_t token, float logprob,
                              size_t rank) {
    open_entry(out, delta, token, logprob);
    member_count(out, "token_id", (size_t)token);
    if (rank > 0)
        member_count(out, "rank", rank);
    else
        member_text(out, "rank", NULL);
}

/* As in vLLM, the list begins with the sampled token, whatever its rank. */
static void write_token_position(buffer *out, const choice_delta *delta, scored_token scored) {
    open_ranked_entry(out, delta, scored.token, scored.logprob, scored.rank);
    buffer_append_text(out, ",\"top_logprobs\":[");
    open_ranked_entry(out, delta, scored.token, scored.logprob, scored.rank);
    buffer_append_text(out, "}");
    for (size_t i = 0; i < scored.top_count; i++) {
        if (scored.top[i].token == scored.token)
            continue;
        open_ranked_entry(out, delta, scored.top[i].token, scored.top[i].value,
                          delta->task->output.listed_tokens > 0 ? 0 : i + 1);
        buffer_append_text(out, "}");
    }
    buffer_append_text(out, "]}");
}

static void emit_positions(buffer *out, const choice_delta *delta, size_t start,
                           position_writer *write) {
    buffer_append_text(out, "[");
    for (size_t at = start; at < delta->sample.token_count && delta_fits(delta, out->length); at++)
        write(out, delta, output_score(delta, at, delta->task->output.logprobs));
    buffer_append_text(out, "]");
}

void emit_chat_logprobs(buffer *out, const choice_delta *delta, size_t start) {
    emit_positions(out, delta, start, write_chat_position);
}

static void member_content(buffer *out, const choice_delta *delta, position_writer *write) {
    if (delta->task->output.logprobs == NOT_ASKED) {
        member_text(out, "logprobs", NULL);
        return;
    }
    buffer_append_text(out, ",\"logprobs\":{\"content\":");
    emit_positions(out, delta, delta->written->tokens, write);
    buffer_append_text(out, "}");
}

void member_chat_logprobs(buffer *out, const choice_delta *delta) {
    member_content(out, delta, write_chat_position);
}

void member_token_logprobs(buffer *out, const choice_delta *delta) {
    member_content(out, delta, write_token_position);
}

/* ---- The prompt ------------------------------------------------------------------------------ */

static void write_ranked(buffer *out, const service *served, berth_token_value entry, size_t rank) {
    emit_comma(out);
    buffer_append_text(out, "\"");
    emit_integer(out, entry.token);
    buffer_append_text(out, "\":{\"logprob\":");
    emit_logprob(out, entry.value);
    member_count(out, "rank", rank);
    emit_key(out, "decoded_token");
    emit_token(out, served, entry.token, false);
    buffer_append_text(out, "}");
}

static void member_prompt_logprobs(buffer *out, const choice_delta *delta) {
    const service *served = delta->job->served;
    size_t most = delta->task->output.prompt_logprobs;
    if (most == NOT_ASKED)
        return;
    if (delta->reply.scored_tokens == 0) {
        member_text(out, "prompt_logprobs", NULL);
        return;
    }
    buffer_append_text(out, ",\"prompt_logprobs\":[null");
    for (size_t at = 1; at < delta->reply.scored_tokens && delta_fits(delta, out->length); at++) {
        if (at <= delta->task->output.unscored_rows) {
            buffer_append_text(out, ",null");
            continue;
        }
        scored_token scored = prompt_score(delta, at, most);
        buffer_append_text(out, ",{");
        /* Clients take the first key for the prompt's own token. */
        write_ranked(out, served, (berth_token_value){scored.token, scored.logprob}, scored.rank);
        for (size_t i = 0; i < scored.top_count; i++)
            if (scored.top[i].token != scored.token)
                write_ranked(out, served, scored.top[i], i + 1);
        buffer_append_text(out, "}");
    }
    buffer_append_text(out, "]");
}

void member_prompt(buffer *out, const choice_delta *delta) {
    const task *owner = delta->task;
    if (owner->output.prompt_token_ids)
        member_ids(out, "prompt_token_ids", owner->prompt.tokens, owner->prompt.count);
    member_prompt_logprobs(out, delta);
}
