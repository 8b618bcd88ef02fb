/* A chat request, its prompt, and a model's answer. Cutting the answer into pieces changes nothing,
 * and a call's arguments are a JSON object if, and only if, it is whole. */
#include <string.h>

#include "base/json.h"
#include "base/sizes.h"
#include "fuzz.h"

/* What a stream has sent of a call stands, and is text. */
static void check_streamed(berth_answer part, const berth_answer *whole) {
    REQUIRE(part.streamed_count <= whole->streamed_count);
    if (part.streamed_count == 0)
        return;
    berth_streamed_call sent = part.streamed[part.streamed_count - 1];
    berth_streamed_call all = whole->streamed[part.streamed_count - 1];
    REQUIRE(strcmp(sent.name, all.name) == 0 && sent.arguments_length <= all.arguments_length);
    REQUIRE(memcmp(sent.arguments, all.arguments, sent.arguments_length) == 0);
    REQUIRE(is_utf8(sent.arguments, sent.arguments_length));
}

static berth_answer feed(berth_parser *parser, size_t index, piece text, size_t stride,
                         const berth_answer *whole) {
    berth_answer answer = {.size = sizeof answer};
    size_t at = 0;
    do {
        /* The engine hands over whole characters. */
        size_t end = size_min(at + stride, text.length);
        while (end < text.length && (text.data[end] & 0xc0) == 0x80)
            end++;
        REQUIRE(berth_parser_feed(parser, index, text.data + at, end - at, end == text.length,
                                  &answer, NULL) == BERTH_OK);
        if (whole)
            check_streamed(answer, whole);
        at = end;
    } while (at < text.length);
    return answer;
}

static bool same(const char *one, size_t length, const char *other, size_t other_length) {
    return length == other_length && memcmp(one, other, length) == 0;
}

static void compare(berth_answer whole, berth_answer cut) {
    REQUIRE(same(whole.reasoning, whole.reasoning_length, cut.reasoning, cut.reasoning_length));
    REQUIRE(same(whole.content, whole.content_length, cut.content, cut.content_length));
    REQUIRE(is_utf8(whole.content, whole.content_length) && whole.call_count == cut.call_count);
    REQUIRE(whole.streamed_count == cut.streamed_count);
    for (size_t i = 0; i < whole.streamed_count; i++) {
        const char *arguments = whole.streamed[i].arguments;
        REQUIRE(strcmp(whole.streamed[i].name, cut.streamed[i].name) == 0);
        REQUIRE(strcmp(arguments, cut.streamed[i].arguments) == 0 && cut.streamed[i].ended);
        json_tokener *reader = json_tokener_new_ex(1000);
        json_object *object = json_tokener_parse_ex(reader, arguments, -1);
        REQUIRE(json_object_is_type(object, json_type_object) == cut.streamed[i].whole);
        json_object_put(object);
        json_tokener_free(reader);
    }
}

bool try_input(piece input) {
    static berth_chat *chat;
    if (!chat)
        REQUIRE(berth_chat_open(scratch_folder(), &chat, NULL) == BERTH_OK);
    piece json = next_part(&input), prompt = next_part(&input);
    berth_parser *parser = NULL;
    berth_error error;
    if (!is_utf8(input.data, input.length) ||
        !accepted(berth_parser_open(chat, json.data, json.length, prompt.data, prompt.length, 2,
                                    &parser, &error),
                  &error))
        return false;
    if (input.length % 4 == 0)
        REQUIRE(berth_parser_expect(parser, "{\"regex\": \".*\"}", NULL) == BERTH_OK);
    berth_answer whole = feed(parser, 0, input, input.length, NULL);
    compare(whole, feed(parser, 1, input, 1 + input.length % 5, &whole));
    berth_parser_close(parser);
    return true;
}
