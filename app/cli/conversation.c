#include "app/cli/conversation.h"

#include <limits.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/utf8.h"

/* Takes `value`, even if it fails. */
static bool add_member(json_object *object, const char *key, json_object *value) {
    if (object && value && json_object_object_add(object, key, value) == 0)
        return true;
    json_object_put(value);
    return false;
}

static berth_status add_message(conversation *self, const char *role, const char *text,
                                size_t length, berth_error *error) {
    size_t valid = utf8_valid_length(text, length);
    if (valid < length)
        return fail(error, BERTH_INVALID,
                    "the %s's message is not UTF-8: it has byte 0x%02X at offset %zu", role,
                    text[valid] & 0xff, valid);
    json_object *message = length <= INT_MAX ? json_object_new_object() : NULL;
    if (message && add_member(message, "role", json_object_new_string(role)) &&
        add_member(message, "content", json_object_new_string_len(text, (int)length)) &&
        json_object_array_add(self->messages, message) == 0)
        return BERTH_OK;
    json_object_put(message);
    return fail_memory(error, "a message");
}

berth_status conversation_open(conversation *self, const char *folder,
                               const berth_chat_options *template, const char *system,
                               berth_error *error) {
    *self = (conversation){.messages = json_object_new_array(), .first_turn = system != NULL};
    if (!self->messages)
        return fail_memory(error, "the conversation");
    if (system)
        TRY(add_message(self, "system", system, strlen(system), error));
    return template ? berth_chat_open_with(folder, template, &self->chat, error) : BERTH_OK;
}

void conversation_close(conversation *self) {
    if (self->chat)
        berth_chat_close(self->chat);
    json_object_put(self->messages);
    *self = (conversation){0};
}

void prompt_release(prompt *self) {
    berth_free(self->tokens);
    berth_parser_close(self->parser);
    self->tokens = NULL;
    self->parser = NULL;
}

/* The two encoders leave out the `skipped` oldest messages after the system's. */

static berth_status encode_chat(const conversation *self, size_t skipped, prompt *next,
                                berth_error *error) {
    buffer request = {0};
    buffer_append_text(&request, "{\"messages\": [");
    size_t count = json_length(self->messages);
    for (size_t i = 0; i < count; i++) {
        if (i == self->first_turn)
            i += skipped;
        const char *message =
            json_object_to_json_string(json_object_array_get_idx(self->messages, i));
        request.failed |= !message;
        buffer_format(&request, "%s%s", message ? message : "", i + 1 < count ? ", " : "]}");
    }
    char *text = NULL;
    size_t length = 0;
    berth_status status = request.failed ? fail_memory(error, "the conversation")
                                         : berth_chat_render(self->chat, request.data,
                                                             request.length, &text, &length, error);
    if (status == BERTH_OK && length == 0)
        status = fail(error, BERTH_INVALID,
                      "the model's chat template gives no text; --raw does without it");
    if (status == BERTH_OK)
        status =
            berth_encode(self->tokenizer, text, length, false, &next->tokens, &next->count, error);
    if (status == BERTH_OK)
        status = berth_parser_open(self->chat, request.data, request.length, text, length, 1,
                                   &next->parser, error);
    berth_free(text);
    buffer_free(&request);
    return status;
}

/* One running text, in which each answer continues its question's line. */
static berth_status encode_plain(const conversation *self, size_t skipped, prompt *next,
                                 berth_error *error) {
    buffer text = {0};
    for (size_t i = 0; i < json_length(self->messages); i++) {
        if (i == self->first_turn)
            i += skipped;
        json_object *content = json_member(json_object_array_get_idx(self->messages, i), "content");
        buffer_append(&text, json_object_get_string(content),
                      (size_t)json_object_get_string_len(content));
        if (i < self->first_turn || (i - self->first_turn) % 2 == 1)
            buffer_append_text(&text, "\n");
    }
    berth_status status = text.failed ? fail_memory(error, "the conversation")
                                      : berth_encode(self->tokenizer, text.data, text.length, true,
                                                     &next->tokens, &next->count, error);
    buffer_free(&text);
    return status;
}

static berth_status encode(const conversation *self, size_t skipped, prompt *next,
                           berth_error *error) {
    berth_status status = self->chat ? encode_chat(self, skipped, next, error) : BERTH_NOT_FOUND;
    next->lacks_template = self->chat && status == BERTH_NOT_FOUND;
    return status == BERTH_NOT_FOUND ? encode_plain(self, skipped, next, error) : status;
}

static berth_status fit(const conversation *self, size_t context, size_t room, prompt *next,
                        berth_error *error) {
    size_t old_turns = (json_length(self->messages) - self->first_turn) / 2;
    for (size_t forgotten = 0;; forgotten++) {
        *next = (prompt){.forgotten_turns = forgotten};
        berth_status status = encode(self, 2 * forgotten, next, error);
        bool alone = forgotten == old_turns;
        if (status == BERTH_OK && next->count + (alone ? 1 : room) <= context)
            return BERTH_OK;
        prompt_release(next);
        TRY(status);
        if (alone)
            return fail(error, BERTH_INVALID,
                        "the prompt has %zu tokens, but with its answer it must fit in a context "
                        "of %zu (--max-model-len)",
                        next->count, context);
    }
}

berth_status conversation_ask(conversation *self, const char *question, size_t length,
                              size_t context, size_t room, prompt *next, berth_error *error) {
    TRY(add_message(self, "user", question, length, error));
    berth_status status = fit(self, context, room, next, error);
    if (status != BERTH_OK)
        json_object_array_del_idx(self->messages, json_length(self->messages) - 1, 1);
    else if (next->forgotten_turns)
        json_object_array_del_idx(self->messages, self->first_turn, 2 * next->forgotten_turns);
    return status;
}

berth_status conversation_add_answer(conversation *self, const buffer *content,
                                     const buffer *reasoning, berth_error *error) {
    TRY(add_message(self, "assistant", content->length ? content->data : "", content->length,
                    error));
    json_object *added = json_object_array_get_idx(self->messages, json_length(self->messages) - 1);
    if (reasoning->length > 0 &&
        !add_member(added, "reasoning_content", json_object_new_string(reasoning->data)))
        return fail_memory(error, "a message");
    return BERTH_OK;
}
