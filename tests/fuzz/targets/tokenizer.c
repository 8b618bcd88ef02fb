/* tokenizer.json or tiktoken.model, tokenizer_config.json and a text. Its tokens decode to valid
 * text, and one at a time within the room that the tokenizer asks for. */
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "fuzz.h"

static void decode(const berth_tokenizer *tokenizer, const int32_t *tokens, size_t count) {
    char *text = NULL;
    size_t length = 0;
    REQUIRE(berth_decode(tokenizer, tokens, count, count % 2, &text, &length, NULL) == BERTH_OK);
    REQUIRE(is_utf8(text, length) && text[length] == '\0');
    berth_free(text);

    char *room = malloc(tokenizer_most_bytes(tokenizer));
    REQUIRE(room);
    text_decoder decoder;
    text_decoder_init(&decoder, tokenizer, false, count % 3 == 0);
    for (size_t i = 0; i < count; i++)
        REQUIRE(is_utf8(room, text_decoder_push(&decoder, tokens[i], room)));
    REQUIRE(is_utf8(room, text_decoder_finish(&decoder, room)));
    free(room);
}

/* The text fits in as many tokens as it has, and truncation gives the last of them. */
static void encode_within(const berth_tokenizer *tokenizer, piece text, const int32_t *tokens,
                          size_t count, size_t kept) {
    berth_encoding options = {
        .size = sizeof options, .add_special = true, .truncate = kept < count, .max_tokens = kept};
    int32_t *end = NULL;
    size_t end_count = 0;
    REQUIRE(berth_encode_within(tokenizer, text.data, text.length, &options, &end, &end_count,
                                NULL) == BERTH_OK);
    REQUIRE(end_count == kept && memcmp(end, tokens + count - kept, kept * sizeof *end) == 0);
    berth_free(end);
}

/* Ranks come after a line for each byte, and have semicolons for line breaks. */
static void put_ranks(piece lines) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    buffer file = {0};
    for (unsigned byte = 0; byte < 256 && lines.length > 0; byte++)
        buffer_format(&file, "%c%c== %u\n", digits[byte >> 2], digits[(byte & 3) << 4], byte);
    for (size_t i = 0; i < lines.length; i++)
        buffer_append(&file, lines.data[i] == ';' ? "\n" : lines.data + i, 1);
    put_file("tiktoken.model", (piece){file.data, file.length});
    buffer_free(&file);
}

/* tiktoken's tokens stand for the text's very bytes. */
static void require_round_trip(const berth_tokenizer *tokenizer, piece text, const int32_t *tokens,
                               size_t count) {
    char *decoded = NULL;
    size_t length = 0;
    REQUIRE(berth_decode(tokenizer, tokens, count, false, &decoded, &length, NULL) == BERTH_OK);
    REQUIRE(length == text.length && (length == 0 || memcmp(decoded, text.data, length) == 0));
    berth_free(decoded);
}

bool try_input(piece input) {
    piece first = next_part(&input), none = piece_of("");
    bool has_ranks = first.length > 0 && first.data[0] != '{';
    put_file("tokenizer.json", has_ranks ? none : first);
    put_ranks(has_ranks ? first : none);
    put_file("tokenizer_config.json", next_part(&input));
    berth_tokenizer *tokenizer = NULL;
    berth_error error;
    if (!accepted(berth_tokenizer_open(scratch_folder(), &tokenizer, &error), &error))
        return false;
    int32_t *tokens = NULL, any[64];
    size_t count = 0;
    bool encoded = accepted(
        berth_encode(tokenizer, input.data, input.length, true, &tokens, &count, &error), &error);
    if (encoded) {
        decode(tokenizer, tokens, count);
        if (has_ranks)
            require_round_trip(tokenizer, input, tokens, count);
        encode_within(tokenizer, input, tokens, count, count);
        encode_within(tokenizer, input, tokens, count, (count + 1) / 2);
        berth_free(tokens);
    }
    /* A model may give its tokens in any order, and some that the tokenizer lacks. */
    for (count = 0; count < input.length && count < sizeof any / sizeof *any; count++)
        any[count] = (uint8_t)input.data[count] % 32 - 1;
    decode(tokenizer, any, count);
    berth_tokenizer_close(tokenizer);
    return encoded;
}
