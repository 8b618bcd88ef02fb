#include "app/server/routes/generate/token_text.h"

#include "base/json_text.h"

void token_bytes_read(token_bytes *self, const service *served, int32_t token, buffer *out) {
    self->spare = (buffer){0};
    self->bytes = self->room;
    self->count = berth_token_bytes(served->tokenizer, token, self->room, sizeof self->room);
    if (self->count <= sizeof self->room)
        return;
    if (buffer_reserve(&self->spare, self->count)) {
        berth_token_bytes(served->tokenizer, token, self->spare.data, self->count);
        self->bytes = self->spare.data;
    } else {
        out->failed = true;
        self->count = 0;
    }
}

size_t count_characters(const char *bytes, size_t count) {
    size_t characters = 0;
    for (size_t i = 0; i < count; i++)
        characters += (bytes[i] & 0xc0) != 0x80;
    return characters;
}

bool token_is_special(const service *served, int32_t token, buffer *out) {
    /* A single byte is no name, and may be a space that the start of a text drops. */
    if (berth_token_bytes(served->tokenizer, token, NULL, 0) < 2)
        return false;
    char *text = NULL;
    size_t length = 0;
    out->failed |=
        berth_decode(served->tokenizer, &token, 1, true, &text, &length, NULL) != BERTH_OK;
    berth_free(text);
    return length == 0;
}

/* A token that is not whole UTF-8 is written as OpenAI does, "bytes:\xe2". With U+FFFD, different
 * tokens would be the same key in top_logprobs. */
size_t emit_token(buffer *out, const service *served, int32_t token, bool as_id) {
    token_bytes piece;
    token_bytes_read(&piece, served, token, out);
    if (as_id) {
        buffer_append_text(out, "\"token_id:");
        emit_integer(out, token);
        buffer_append_text(out, "\"");
    } else if (is_valid_utf8(piece.bytes, piece.count)) {
        emit_string(out, piece.bytes, piece.count);
    } else {
        buffer_append_text(out, "\"bytes:");
        for (size_t i = 0; i < piece.count; i++)
            buffer_format(out, "\\\\x%02x", (uint8_t)piece.bytes[i]);
        buffer_append_text(out, "\"");
    }
    size_t characters = count_characters(piece.bytes, piece.count);
    buffer_free(&piece.spare);
    return characters;
}
