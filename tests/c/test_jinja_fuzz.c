/* Mutated templates must render to valid UTF-8 or fail with a message. Under the sanitizers this
 * also shows that no path reads out of bounds or leaks. */
#include "testing.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/file.h"
#include "text/chat.h"

enum { ROUNDS = 30000 };

static const char variables[] =
    "{\"s\": \" H\\u00e9llo, \\ud83c\\udf0d\\n\", \"n\": 7, \"xs\": [3, 1.5, 2],"
    " \"d\": {\"b\": null, \"a\": [true]},"
    " \"ms\": [{\"role\": \"user\", \"text\": \"Hi\"}, {\"role\": \"tool\", \"text\": \"a=b\"}]}";

/* Words are separated by spaces, so that swapping them often leaves a template that still runs. */
static const char *const seeds[] = {
    "{%- for m in ms if m.role != 'x' %} {{ loop.index ~ m['text'] | trim }} {% if loop.last %} "
    "{% break %} {% elif loop.nextitem %} {{ loop.cycle( 1 , 2 ) }} {% endif %} {% else %} - "
    "{% endfor -%}",
    "{% macro f( a , b = 2 ) %} {{ f( a - 1 ) if a > 0 else b }} {% endmacro %} {{ f( n ) }}",
    "{% set ns = namespace( t = [] ) %} {% for k , v in d .items() %} {% set ns.t = ns.t + [ k ] "
    "%} {% endfor %} {{ ns.t | join( s ) }}",
    "{{ s [ 1 : -1 : 2 ] + s [ n ] * 2 }} {{ xs [ :: -1 ] }} {{ n // 2 % 3 ** 2 / 0.5e1 }}",
    "{{ d | tojson( indent = 2 , sort_keys = true ) }} {{ { 'k' : ( s , none ) } }} {# note #}",
    "{{ ms | selectattr( 'role' , 'eq' , 'user' ) | map( attribute = 'text' ) | unique | list }}",
    "{{ xs | sort | reverse | first | round( 1 ) | int }} {{ d | dictsort | last | length }}",
    "{{ s .split( 'l' , 1 ) }} {{ s .rsplit( ) }} {{ s .rfind( '' , -9 , 9223372036854775807 ) }}",
    "{{ s .replace( '' , '\\u00df' ) | upper | indent( 2 ) | title | safe + '<' }}",
    "{{ '%s %d' % ( s , n ) }} {{ '{} {a}' .format( xs , a = 1 ) }} {{ '1_0.5' | float }}",
    "{% set t | lower %} \xce\x91\xce\xa3 {% raw %} {{ {% endraw %} {% endset %} {{ t is string "
    "and not t in xs or range( 1 , n , 2 ) | sum }}",
};

static size_t below(uint64_t *state, size_t bound) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(*state >> 33) % bound;
}

static jinja_span random_word(uint64_t *state, const char *text) {
    const char *start = text + below(state, strlen(text));
    while (start > text && start[-1] != ' ')
        start--;
    return (jinja_span){start, strcspn(start, " ")};
}

/* Replaces a word with another, with one byte, or with nothing; or cuts the template there. */
static void mutate(uint64_t *state, buffer *source) {
    jinja_span old = random_word(state, source->data);
    jinja_span word = random_word(state, seeds[below(state, COUNT_OF(seeds))]);
    char byte = (char)(1 + below(state, 255));
    size_t choice = below(state, 16);
    if (choice < 2)
        word = (jinja_span){&byte, choice};
    buffer result = {0};
    buffer_append(&result, source->data, (size_t)(old.data - source->data));
    buffer_append(&result, word.data, word.length);
    buffer_append_text(&result, choice == 2 ? " " : old.data + old.length);
    buffer_free(source);
    *source = result;
}

static void compile_and_render(jinja_context *context, void *source) {
    jinja_value given = chat_parse_json(context, jinja_span_of(variables), "the variables");
    const jinja_template *template = jinja_compile(context, "fuzz", jinja_span_of(source));
    jinja_span text = jinja_render(context, template, given.table);
    assert_int_equal(jinja_valid_prefix(text), text.length);
    assert_int_equal(context->depth, 0);
}

static berth_status run(const char *source, jinja_limits limits) {
    jinja_context context = {.limits = limits};
    berth_status status = jinja_protect(&context, compile_and_render, (void *)source);
    assert_true(status == BERTH_OK || status == BERTH_INVALID || status == BERTH_UNSUPPORTED);
    assert_true(status == BERTH_OK || context.error.message[0]);
    assert_true(context.memory <= limits.memory);
    jinja_context_free(&context);
    return status;
}

static const jinja_limits small = {.steps = 50000, .memory = MIB, .text = 64 * KIB, .depth = 100};

static void test_mutated_templates_render_or_fail_cleanly(void **unused) {
    (void)unused;
    uint64_t state = 1;
    size_t rendered = 0;
    for (size_t round = 0; round < ROUNDS; round++) {
        buffer source = {0};
        buffer_append_text(&source, seeds[round % COUNT_OF(seeds)]);
        for (size_t left = 1 + below(&state, 3); left && source.length; left--)
            mutate(&state, &source);
        rendered += run(source.data, small) == BERTH_OK;
        buffer_free(&source);
    }
    /* If nearly all failed to parse, the interpreter would have gone untested. */
    assert_in_range(rendered, ROUNDS / 20, ROUNDS - 1);
}

/* This jumps out of every place that counts a step. */
static void test_running_out_of_steps_is_clean_anywhere(void **unused) {
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(seeds); i++) {
        assert_int_equal(run(seeds[i], small), BERTH_OK);
        jinja_limits limits = small;
        for (limits.steps = 0; run(seeds[i], limits) != BERTH_OK;)
            limits.steps++;
        assert_true(limits.steps > 0);
    }
}

static berth_chat *open_model(const char *config) {
    char folder[] = "/tmp/berth-chat-XXXXXX", path[PATH_MAX];
    assert_non_null(mkdtemp(folder));
    assert_int_equal(path_join(path, folder, "tokenizer_config.json", NULL), BERTH_OK);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(config, file);
    fclose(file);
    berth_chat *chat = NULL;
    berth_status status = berth_chat_open(folder, &chat, NULL);
    unlink(path);
    rmdir(folder);
    assert_int_equal(status == BERTH_OK, chat != NULL);
    return chat;
}

/* Requests also pass through json-c, whose objects are not in the arena. */
static void test_mutated_requests_render_or_fail_cleanly(void **unused) {
    (void)unused;
    static const char request[] =
        "{ \"continue_final_message\": true , \"tools\": [ {} ] , \"messages\": [ { \"role\": "
        "\"assistant\" , \"tool_calls\": [ { \"function\": { \"arguments\": \"{\\\"a\\\": 1 }\" } "
        "} ] } , { \"role\": \"developer\" , \"content\": [ { \"type\": \"text\" , \"text\": "
        "\"Hi\" } ] } ] , \"chat_template_kwargs\": { \"n\": 1 } }";
    assert_null(open_model("{\"bos_token\": \"<s>\", \"chat_template\": 1}"));
    berth_chat *chat = open_model("{\"chat_template\": \"{{ messages | tojson }}\"}");
    assert_non_null(chat);
    uint64_t state = 2;
    size_t rendered = 0;
    for (size_t round = 0; round < ROUNDS / 4; round++) {
        buffer json = {0};
        buffer_append_text(&json, request);
        mutate(&state, &json);
        char *text = NULL;
        size_t length = 0;
        if (berth_chat_render(chat, json.data, json.length, &text, &length, NULL) == BERTH_OK) {
            assert_int_equal(jinja_valid_prefix((jinja_span){text, length}), length);
            rendered++;
        }
        berth_free(text);
        buffer_free(&json);
    }
    assert_in_range(rendered, 1, ROUNDS / 4 - 1);
    berth_chat_close(chat);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_mutated_templates_render_or_fail_cleanly),
        cmocka_unit_test(test_running_out_of_steps_is_clean_anywhere),
        cmocka_unit_test(test_mutated_requests_render_or_fail_cleanly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
