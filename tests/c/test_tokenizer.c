/* What only the engine sees of a tokenizer: each push of the streaming decoder, and the end token.
 * Whole texts are compared with the tokenizers library in tests/python. */
#include "testing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/sizes.h"
#include "text/tokenizer.h"

#define REPLACEMENT "\xef\xbf\xbd"

/* In every file below: "<s>", " a", " ", then the bytes E2, 82, AC of the euro sign. */
enum { START, SPACE_A, SPACE, EURO_1, EURO_2, EURO_3, STRAY_BYTES };

#define TOKENIZER(vocab, decoder)                                                                  \
    "{\"added_tokens\": [{\"id\": 0, \"content\": \"<s>\", \"special\": true}],"                   \
    " \"model\": {\"merges\": [], \"vocab\": {\"<s>\": 0, " vocab "}}, \"decoder\": " decoder "}"
#define MARKED_VOCAB "\"▁a\": 1, \"▁\": 2, \"<0xE2>\": 3, \"<0x82>\": 4, \"<0xAC>\": 5"

static const char byte_level[] =
    TOKENIZER("\"Ġa\": 1, \"Ġ\": 2, \"â\": 3, \"Ĥ\": 4, \"¬\": 5, \"ÿÿÿÿÿÿÿÿ\": 6",
              "{\"type\": \"ByteLevel\"}");
static const char metaspace[] =
    TOKENIZER(MARKED_VOCAB, "{\"type\": \"Metaspace\", \"replacement\": \"▁\"}");
static const char byte_fallback[] = TOKENIZER(
    MARKED_VOCAB, "{\"type\": \"Sequence\", \"decoders\": ["
                  "{\"type\": \"Replace\", \"pattern\": {\"String\": \"▁\"}, \"content\": \" \"},"
                  "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"},"
                  "{\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}]}");

/* Opens a folder with these files, leaving out those that are NULL, and then deletes it. */
static berth_tokenizer *open_files(const char *tokenizer_json, const char *config, const char *map,
                                   berth_error *error) {
    const char *names[] = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"};
    const char *contents[] = {tokenizer_json, config, map};
    char folder[] = "/tmp/berth-tokenizer-XXXXXX";
    char paths[COUNT_OF(names)][PATH_MAX];
    assert_non_null(mkdtemp(folder));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_int_equal(path_join(paths[i], folder, names[i], NULL), BERTH_OK);
        FILE *file = contents[i] ? fopen(paths[i], "w") : NULL;
        if (file) {
            fputs(contents[i], file);
            assert_int_equal(fclose(file), 0);
        }
    }
    berth_tokenizer *tokenizer = NULL;
    berth_tokenizer_open(folder, &tokenizer, error);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unlink(paths[i]);
    rmdir(folder);
    return tokenizer;
}

typedef struct stream_case {
    const char *file;
    bool skip_special, continues;
    size_t count;
    int32_t tokens[6];
    const char *expected; /* what each push writes, then what finish does, with "|" between */
} stream_case;

static void check_streams(const stream_case *cases, size_t case_count) {
    for (const stream_case *row = cases; row < cases + case_count; row++) {
        berth_tokenizer *tokenizer = open_files(row->file, NULL, NULL, NULL);
        assert_non_null(tokenizer);
        size_t most = tokenizer_most_bytes(tokenizer);
        char *out = test_malloc(most);
        buffer written = {0};
        text_decoder decoder;
        text_decoder_init(&decoder, tokenizer, row->skip_special, row->continues);
        for (size_t i = 0; i <= row->count; i++) {
            size_t length = i < row->count ? text_decoder_push(&decoder, row->tokens[i], out)
                                           : text_decoder_finish(&decoder, out);
            assert_in_range(length, 0, most);
            buffer_append(&written, out, length);
            buffer_append_text(&written, i < row->count ? "|" : "");
        }
        assert_string_equal(written.data, row->expected);
        assert_int_equal(text_decoder_finish(&decoder, out), 0);
        buffer_free(&written);
        test_free(out);
        berth_tokenizer_close(tokenizer);
    }
}

static void a_character_arrives_whole_with_its_last_byte(void **state) {
    (void)state;
    static const stream_case cases[] = {
        {byte_level, false, false, 4, {EURO_1, EURO_2, EURO_3, SPACE_A}, "||€| a|"},
        {byte_fallback, false, false, 4, {EURO_1, EURO_2, EURO_3, SPACE_A}, "||€| a|"},
        {byte_level, true, false, 6, {EURO_1, -1, START, EURO_2, INT32_MAX, EURO_3}, "|||||€|"},
    };
    check_streams(cases, COUNT_OF(cases));
}

static void an_unfinished_character_is_replaced(void **state) {
    (void)state;
    static const stream_case cases[] = {
        {byte_level, false, false, 2, {EURO_1, EURO_2}, "||" REPLACEMENT},
        {byte_level, false, false, 2, {EURO_1, SPACE_A}, "|" REPLACEMENT " a|"},
        {byte_fallback, false, false, 2, {EURO_1, EURO_2}, "||" REPLACEMENT REPLACEMENT},
        {byte_fallback, false, false, 4, {EURO_1, EURO_2, EURO_3, EURO_1}, "||€||" REPLACEMENT},
    };
    check_streams(cases, COUNT_OF(cases));
}

static void the_most_bytes_cover_a_token_of_nothing_but_stray_bytes(void **state) {
    (void)state;
#define THREE REPLACEMENT REPLACEMENT REPLACEMENT
    static const stream_case cases[] = {
        {byte_level, false, false, 2, {EURO_1, STRAY_BYTES}, "|" THREE THREE THREE "|"},
    };
    check_streams(cases, COUNT_OF(cases));
}

static void a_leading_space_is_kept_only_after_a_prompt(void **state) {
    (void)state;
    static const stream_case cases[] = {
        {byte_fallback, false, false, 2, {SPACE_A, SPACE_A}, "a| a|"},
        {byte_fallback, false, true, 2, {SPACE_A, SPACE_A}, " a| a|"},
        {byte_fallback, true, false, 3, {START, SPACE, SPACE_A}, "|| a|"},
        {byte_fallback, false, false, 2, {START, SPACE_A}, "<s>| a|"},
        {metaspace, true, false, 3, {START, SPACE_A, SPACE_A}, "|a| a|"},
        {metaspace, true, true, 2, {SPACE_A, SPACE_A}, " a| a|"},
        {byte_level, false, false, 1, {SPACE_A}, " a|"},
    };
    check_streams(cases, COUNT_OF(cases));
}

static void the_end_token_is_read_in_every_spelling(void **state) {
    (void)state;
    static const struct {
        const char *config, *map;
        int32_t expected;
    } cases[] = {
        {NULL, NULL, -1},
        {"{\"eos_token\": \"<s>\"}", "{\"eos_token\": \"▁\"}", START},
        {"\xef\xbb\xbf{\r\n\"eos_token\": {\"content\": \"▁a\"}\r\n}\r\n", NULL, SPACE_A},
        {"{\"eos_token\": null}", NULL, -1},
        {"{\"eos_token\": null}", "{\"eos_token\": {\"content\": \"▁\"}}", SPACE},
        {NULL, "{\"eos_token\": \"▁\"}", SPACE},
        {"{\"eos_token\": \"</s>\"}", NULL, EURO_3 + 1}, /* added, as in AutoTokenizer */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        berth_tokenizer *tokenizer = open_files(metaspace, cases[i].config, cases[i].map, NULL);
        assert_non_null(tokenizer);
        assert_int_equal(tokenizer_end_token(tokenizer), cases[i].expected);
        berth_tokenizer_close(tokenizer);
    }
}

static void an_end_token_of_another_type_is_refused(void **state) {
    (void)state;
    berth_error error = {0};
    assert_null(open_files(metaspace, "{\"eos_token\": 2}", NULL, &error));
    assert_int_equal(error.status, BERTH_INVALID);
    assert_non_null(strstr(error.message, "tokenizer_config.json: eos_token is 2, but must be"));
}

/* Here as well as in Python, because only a C program can run under the leak checker. */
static void a_damaged_file_is_refused_or_works(void **state) {
    (void)state;
    static const char whole[] =
        "{\"added_tokens\": [{\"id\": 3, \"content\": \"é\"}, {\"id\": 4, \"content\": \"<s>\"}],"
        " \"normalizer\": {\"type\": \"Sequence\", \"normalizers\": [{\"type\": \"NFC\"},"
        "  {\"type\": \"Replace\", \"pattern\": {\"Regex\": \"\\\\s+\"}, \"content\": \"b\"}]},"
        " \"pre_tokenizer\": {\"type\": \"Metaspace\", \"replacement\": \"▁\"},"
        " \"post_processor\": {\"type\": \"TemplateProcessing\","
        "  \"single\": [{\"SpecialToken\": {\"id\": \"s\"}}, {\"Sequence\": {\"id\": \"A\"}}],"
        "  \"special_tokens\": {\"s\": {\"ids\": [4]}}},"
        " \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]}}";
    static const char prompt[] = "ab e\xcc\x81<s>a";
    size_t opened = 0, refused = 0;
    for (size_t at = 0; at + 1 < sizeof whole; at++) {
        char damaged[sizeof whole];
        memcpy(damaged, whole, sizeof whole);
        damaged[at] = (char)(damaged[at] ^ (1 << at % 3));
        berth_error error = {0};
        berth_tokenizer *tokenizer = open_files(damaged, NULL, NULL, &error);
        if (!tokenizer) {
            assert_non_null(strstr(error.message, "tokenizer.json"));
            refused++;
            continue;
        }
        int32_t *tokens = NULL;
        char *text = NULL;
        size_t count = 0, length = 0;
        assert_int_equal(
            berth_encode(tokenizer, prompt, strlen(prompt), true, &tokens, &count, NULL), BERTH_OK);
        assert_int_equal(berth_decode(tokenizer, tokens, count, false, &text, &length, NULL),
                         BERTH_OK);
        assert_int_equal(strlen(text), length);
        berth_free(text);
        berth_free(tokens);
        berth_tokenizer_close(tokenizer);
        opened++;
    }
    assert_true(opened > 0 && refused > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_character_arrives_whole_with_its_last_byte),
        cmocka_unit_test(an_unfinished_character_is_replaced),
        cmocka_unit_test(the_most_bytes_cover_a_token_of_nothing_but_stray_bytes),
        cmocka_unit_test(a_leading_space_is_kept_only_after_a_prompt),
        cmocka_unit_test(the_end_token_is_read_in_every_spelling),
        cmocka_unit_test(an_end_token_of_another_type_is_refused),
        cmocka_unit_test(a_damaged_file_is_refused_or_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
