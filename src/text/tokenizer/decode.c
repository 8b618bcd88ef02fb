/* Incremental detokenization: tokens to valid UTF-8, one token at a time. */
#include "base/error.h"
#include "text/tokenizer.h"
#include "text/tokenizer/parts.h"

static const span replacement_character = {"\xef\xbf\xbd", 3};

/* The functions that write return the new end of the output. */

static char *put_character(text_decoder *self, span character, char *out) {
    if (self->spaces_to_strip > 0 && character.data[0] == ' ') {
        self->spaces_to_strip--;
        return out;
    }
    self->spaces_to_strip = 0;
    memcpy(out, character.data, character.length);
    return out + character.length;
}

/* Gives up on the held bytes. ByteLevel writes one U+FFFD for them, and ByteFallback one each. */
static char *drop_held(text_decoder *self, char *out) {
    bool each = self->tokenizer->decoder.byte_fallback;
    for (size_t i = 0; i < self->held_count && (each || i == 0); i++)
        out = put_character(self, replacement_character, out);
    self->held_count = 0;
    return out;
}

/* Whether `byte` can follow the held bytes in well-formed UTF-8. The narrower ranges for a second
 * byte rule out overlong forms, surrogates and values past U+10FFFF. */
static bool fits(const text_decoder *self, uint8_t byte) {
    if (self->held_count == 0)
        return byte < 0x80 || (byte >= 0xc2 && byte <= 0xf4);
    uint8_t lead = self->held_count == 1 ? self->held[0] : 0;
    uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= least && byte <= most;
}

static char *put_byte(text_decoder *self, uint8_t byte, char *out) {
    if (!fits(self, byte)) {
        out = drop_held(self, out);
        self->broken_run = self->tokenizer->decoder.byte_fallback;
    }
    if (self->broken_run || !fits(self, byte))
        return put_character(self, replacement_character, out);
    self->held[self->held_count++] = byte;
    if (self->held_count < unicode_width(self->held[0]))
        return out;
    span character = {(const char *)self->held, self->held_count};
    self->held_count = 0;
    return put_character(self, character, out);
}

/* An added token may have characters that spell no byte. Then all of it is plain text. */
static bool spells_bytes(span spelling) {
    for (size_t at = 0; at < spelling.length;)
        if (unicode_to_byte(unicode_next(spelling, &at)) < 0)
            return false;
    return true;
}

static int hex_digit(char digit) {
    if (digit >= '0' && digit <= '9')
        return digit - '0';
    int lower = digit | 0x20;
    return lower >= 'a' && lower <= 'f' ? lower - 'a' + 10 : -1;
}

/* The value of a <0xNN> token, or -1. */
static int fallback_byte(span spelling) {
    if (spelling.length != 6 || memcmp(spelling.data, "<0x", 3) != 0 || spelling.data[5] != '>')
        return -1;
    int high = hex_digit(spelling.data[3]), low = hex_digit(spelling.data[4]);
    return high < 0 || low < 0 ? -1 : high * 16 + low;
}

static char *put_plain(text_decoder *self, span spelling, char *out) {
    static const span space = {" ", 1};
    const decoder_rules *rules = &self->tokenizer->decoder;
    out = drop_held(self, out);
    self->broken_run = false;
    if (rules->space_separated && self->started)
        out = put_character(self, space, out);
    for (size_t at = 0; at < spelling.length;) {
        size_t start = at;
        if (unicode_next(spelling, &at) != rules->space_mark)
            out = put_character(self, span_cut(spelling, start, at), out);
        else if (self->started || !rules->drops_first_marks)
            out = put_character(self, space, out);
    }
    return out;
}

static char *put_token(text_decoder *self, span spelling, char *out) {
    const decoder_rules *rules = &self->tokenizer->decoder;
    if (rules->byte_level && spells_bytes(spelling)) {
        for (size_t at = 0; at < spelling.length;)
            out = put_byte(self, (uint8_t)unicode_to_byte(unicode_next(spelling, &at)), out);
        return out;
    }
    int byte = rules->byte_fallback ? fallback_byte(spelling) : -1;
    return byte < 0 ? put_plain(self, spelling, out) : put_byte(self, (uint8_t)byte, out);
}

void text_decoder_init(text_decoder *decoder, const berth_tokenizer *tokenizer, bool skip_special,
                       bool continues) {
    *decoder =
        (text_decoder){.tokenizer = tokenizer, .skip_special = skip_special, .started = continues};
    if (!continues)
        decoder->spaces_to_strip = tokenizer->decoder.spaces_to_strip;
}

size_t text_decoder_push(text_decoder *decoder, int32_t token, char *out) {
    const vocabulary *tokens = &decoder->tokenizer->vocabulary;
    if (!vocabulary_has(tokens, token) || (decoder->skip_special && tokens->entries[token].special))
        return 0;
    char *end = put_token(decoder, vocabulary_text(tokens, token), out);
    decoder->started = true;
    return (size_t)(end - out);
}

size_t text_decoder_finish(text_decoder *decoder, char *out) {
    decoder->broken_run = false;
    return (size_t)(drop_held(decoder, out) - out);
}

bool tokenizer_is_special_in(const berth_tokenizer *tokenizer, int32_t token, const char *text) {
    const vocabulary *tokens = &tokenizer->vocabulary;
    if (!text || !vocabulary_has(tokens, token) || !tokens->entries[token].special)
        return false;
    span name = vocabulary_spelling(tokens, token);
    return memmem(text, strlen(text), name.data, name.length) != NULL;
}

size_t tokenizer_most_bytes(const berth_tokenizer *tokenizer) {
    /* At worst three held bytes and each byte of the token become U+FFFD. */
    return (3 + tokenizer->vocabulary.longest) * replacement_character.length;
}

bool tokenizer_is_special(const berth_tokenizer *tokenizer, int32_t token) {
    const vocabulary *tokens = &tokenizer->vocabulary;
    return vocabulary_has(tokens, token) && tokens->entries[token].special;
}

static size_t put_raw(char *bytes, size_t capacity, size_t count, int byte) {
    if (count < capacity)
        bytes[count] = (char)byte;
    return count + 1;
}

size_t berth_token_bytes(const berth_tokenizer *tokenizer, int32_t token, char *bytes,
                         size_t capacity) {
    if (!tokenizer || !vocabulary_has(&tokenizer->vocabulary, token))
        return 0;
    const decoder_rules *rules = &tokenizer->decoder;
    span spelling = vocabulary_text(&tokenizer->vocabulary, token);
    if (rules->byte_fallback && fallback_byte(spelling) >= 0)
        return put_raw(bytes, capacity, 0, fallback_byte(spelling));
    bool byte_level = rules->byte_level && spells_bytes(spelling);
    size_t count = rules->space_separated ? put_raw(bytes, capacity, 0, ' ') : 0;
    for (size_t at = 0; at < spelling.length;) {
        size_t start = at;
        int32_t code = unicode_next(spelling, &at);
        if (byte_level || code == rules->space_mark)
            count = put_raw(bytes, capacity, count, byte_level ? unicode_to_byte(code) : ' ');
        else
            while (start < at)
                count = put_raw(bytes, capacity, count, (uint8_t)spelling.data[start++]);
    }
    return count;
}

berth_status berth_decode(const berth_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                          bool skip_special, char **text, size_t *length, berth_error *error) {
    if (!tokenizer || (!tokens && count > 0) || !text || !length)
        return fail(error, BERTH_INVALID, "berth_decode needs a tokenizer, tokens and its results");
    text_decoder decoder;
    text_decoder_init(&decoder, tokenizer, skip_special, false);
    buffer out = {0};
    for (size_t i = 0; i <= count && buffer_reserve(&out, tokenizer_most_bytes(tokenizer)); i++) {
        char *end = out.data + out.length;
        out.length += i < count ? text_decoder_push(&decoder, tokens[i], end)
                                : text_decoder_finish(&decoder, end);
        out.data[out.length] = '\0';
    }
    *length = out.failed ? 0 : out.length;
    *text = buffer_take(&out);
    return *text ? BERTH_OK : fail_memory(error, "the decoded text");
}
