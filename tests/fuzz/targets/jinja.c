/* A template. It renders to valid text or fails with a message, within its limits, and running out
 * of steps is clean wherever it happens. */
#include "fuzz.h"
#include "text/chat.h"

static const char variables[] =
    "{\"s\": \" H\\u00e9llo, \\ud83c\\udf0d\\n\", \"n\": 7, \"xs\": [3, 1.5, 2],"
    " \"d\": {\"b\": null, \"a\": [true]},"
    " \"ms\": [{\"role\": \"user\", \"text\": \"Hi\"}, {\"role\": \"tool\", \"text\": \"a=b\"}]}";

static void compile_and_render(jinja_context *context, void *argument) {
    const piece *source = argument;
    jinja_value given = chat_parse_json(context, jinja_span_of(variables), "the variables");
    const jinja_template *template =
        jinja_compile(context, "fuzz", (jinja_span){source->data, source->length});
    jinja_span text = jinja_render(context, template, given.table);
    REQUIRE(is_utf8(text.data, text.length) && context->depth == 0);
}

static bool renders(piece source, size_t most_steps, size_t *steps) {
    jinja_context context = {
        .limits = {.steps = most_steps, .memory = MIB, .text = 64 * KIB, .depth = 100}};
    bool rendered = accepted(jinja_protect(&context, compile_and_render, &source), &context.error);
    REQUIRE(context.memory <= context.limits.memory);
    *steps = context.steps;
    jinja_context_free(&context);
    return rendered;
}

bool try_input(piece input) {
    size_t steps = 0, unused = 0;
    if (!renders(input, 50000, &steps))
        return false;
    for (size_t most = input.length % 16; most < steps; most += 1 + steps / 16)
        REQUIRE(!renders(input, most, &unused));
    return true;
}
