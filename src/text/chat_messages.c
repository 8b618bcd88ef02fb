/* Normalises OpenAI-style messages (content parts, tool calls, reasoning) into what chat templates
 * expect. */
#include <stdio.h>

#include "text/chat.h"
#include "text/jinja/print.h"

enum { PATH_BYTES = 96 };

/* APIs use any of these; templates read the first or the second. */
static const char *const reasoning_fields[] = {"reasoning_content", "thinking", "reasoning"};

/* `where` ends in the dot that a key would follow. */
static void require_dict(jinja_context *context, jinja_value value, const char *where) {
    if (value.kind != JINJA_DICT)
        jinja_fail(context, "%.*s is %s, but must be an object", (int)strlen(where) - 1, where,
                   jinja_describe(value));
}

static jinja_span required_string(jinja_context *context, jinja_value dict, const char *where,
                                  const char *key) {
    jinja_value value = chat_member(context, dict, where, key, JINJA_KIND(STRING), "a string");
    if (!jinja_given(value))
        jinja_fail(context, "%s%s is missing", where, key);
    return value.text;
}

/* The kinds of part that hold text, and the member that has it. */
static const struct part_type {
    const char *type, *member;
} part_types[] = {{"text", "text"},
                  {"input_text", "text"},
                  {"output_text", "text"},
                  {"refusal", "refusal"},
                  {"thinking", "thinking"}};

typedef struct joined_text {
    jinja_writer writer;
    size_t parts;
} joined_text;

static void join(jinja_context *context, joined_text *text, jinja_span part) {
    if (text->parts++ > 0)
        jinja_write(context, &text->writer, jinja_span_of("\n"));
    jinja_write(context, &text->writer, part);
}

/* Parts of type `thinking` go to `thinking`, which may be `text`. Mistral's hold parts in turn. */
static void join_parts(jinja_context *context, jinja_items parts, const char *list,
                       joined_text *text, joined_text *thinking) {
    for (size_t i = 0; i < parts.count; i++) {
        jinja_value part = parts.at[i];
        if (part.kind == JINJA_STRING) {
            join(context, text, part.text);
            continue;
        }
        char where[PATH_BYTES];
        snprintf(where, sizeof where, "%.70s[%zu].", list, i);
        require_dict(context, part, where);
        jinja_span type = required_string(context, part, where, "type");
        const struct part_type *row = part_types;
        while (row < part_types + COUNT_OF(part_types) && !jinja_is(type, row->type))
            row++;
        if (row == part_types + COUNT_OF(part_types))
            jinja_fail_with(context, BERTH_UNSUPPORTED,
                            "%stype is '%.*s', but only 'text' is supported", where,
                            JINJA_QUOTE(type));
        bool thinks = jinja_is(type, "thinking");
        jinja_value inner = jinja_get(context, part.table, jinja_word(row->member));
        if (thinks && inner.kind == JINJA_LIST) {
            snprintf(where, sizeof where, "%.60s[%zu].thinking", list, i);
            join_parts(context, inner.items, where, thinking, thinking);
        } else {
            join(context, thinks ? thinking : text,
                 required_string(context, part, where, row->member));
        }
    }
}

/* Makes the content a string. What an assistant thought becomes its reasoning. */
static void normalize_content(jinja_context *context, jinja_value message, const char *where,
                              bool is_assistant) {
    jinja_value content =
        chat_member(context, message, where, "content", JINJA_KIND(STRING) | JINJA_KIND(LIST),
                    "a string or a list of parts");
    joined_text text = {0}, thinking = {0};
    if (content.kind == JINJA_LIST) {
        char list[PATH_BYTES];
        snprintf(list, sizeof list, "%.70scontent", where);
        join_parts(context, content.items, list, &text, is_assistant ? &thinking : &text);
        content = jinja_string(jinja_written(&text.writer));
    } else if (!jinja_given(content)) {
        content = jinja_get(context, message.table, jinja_word("refusal"));
    }
    jinja_set(context, message.table, jinja_word("content"),
              content.kind == JINJA_STRING ? content : jinja_word(""));
    jinja_value reasoning = jinja_word("reasoning_content");
    if (thinking.parts > 0 && !jinja_truth(jinja_get(context, message.table, reasoning)))
        jinja_set(context, message.table, reasoning, jinja_string(jinja_written(&thinking.writer)));
}

/* Templates ask `'tool_calls' in message`, so a member that holds nothing has to go. */
static jinja_value copy_filled_members(jinja_context *context, jinja_value dict) {
    jinja_value copy = jinja_dict(context);
    for (size_t i = 0; i < dict.table->count; i++) {
        jinja_entry entry = dict.table->entries[i];
        if (jinja_is(entry.key.text, "tool_calls") ? jinja_truth(entry.value)
                                                   : entry.value.kind != JINJA_NONE)
            jinja_add(context, copy.table, entry.key, entry.value);
    }
    return copy;
}

static jinja_value with_member(jinja_context *context, jinja_value dict, const char *key,
                               jinja_value value) {
    jinja_value copy = jinja_dict(context);
    for (size_t i = 0; i < dict.table->count; i++)
        jinja_add(context, copy.table, dict.table->entries[i].key, dict.table->entries[i].value);
    jinja_set(context, copy.table, jinja_word(key), value);
    return copy;
}

/* Text that is not a JSON object stays text: models write such calls, and clients send them back.
 */
static jinja_value normalize_function(jinja_context *context, jinja_value function, bool as_text) {
    jinja_value given = jinja_get(context, function.table, jinja_word("arguments"));
    jinja_value arguments = {0};
    if (as_text && given.kind == JINJA_DICT)
        arguments = jinja_string(jinja_print_json(context, given, JINJA_PLAIN_JSON));
    else if (!as_text && given.kind == JINJA_STRING)
        arguments =
            given.text.length ? chat_parse_arguments(context, given.text) : jinja_dict(context);
    return jinja_given(arguments) ? with_member(context, function, "arguments", arguments)
                                  : function;
}

static jinja_value normalize_calls(jinja_context *context, jinja_items calls, size_t message,
                                   bool as_text) {
    jinja_list result = {0};
    for (size_t i = 0; i < calls.count; i++) {
        char where[PATH_BYTES];
        snprintf(where, sizeof where, "messages[%zu].tool_calls[%zu].", message, i);
        jinja_value call = calls.at[i];
        require_dict(context, call, where);
        jinja_value function =
            chat_member(context, call, where, "function", JINJA_KIND(DICT), "an object");
        jinja_append(context, &result,
                     jinja_given(function)
                         ? with_member(context, call, "function",
                                       normalize_function(context, function, as_text))
                         : normalize_function(context, call, as_text));
    }
    return jinja_sequence(JINJA_LIST, jinja_listed(result));
}

static void share_reasoning(jinja_context *context, jinja_table *message) {
    jinja_value reasoning = {0};
    for (size_t i = 0; i < COUNT_OF(reasoning_fields) && !jinja_truth(reasoning); i++) {
        jinja_value field = jinja_get(context, message, jinja_word(reasoning_fields[i]));
        reasoning = jinja_given(field) ? field : reasoning;
    }
    if (!jinja_given(reasoning))
        return;
    jinja_set(context, message, jinja_word("reasoning_content"), reasoning);
    if (!jinja_truth(jinja_get(context, message, jinja_word("thinking"))))
        jinja_set(context, message, jinja_word("thinking"), reasoning);
}

static jinja_value normalize_message(jinja_context *context, jinja_value given, size_t index,
                                     chat_dialect dialect) {
    char where[PATH_BYTES];
    snprintf(where, sizeof where, "messages[%zu].", index);
    require_dict(context, given, where);
    jinja_value message = copy_filled_members(context, given);
    jinja_span role = required_string(context, message, where, "role");
    if (jinja_is(role, "developer") && !dialect.knows_developer)
        jinja_set(context, message.table, jinja_word("role"), jinja_word("system"));

    normalize_content(context, message, where, jinja_is(role, "assistant"));
    jinja_value calls =
        chat_member(context, message, where, "tool_calls", JINJA_KIND(LIST), "a list");
    if (jinja_given(calls))
        jinja_set(context, message.table, jinja_word("tool_calls"),
                  normalize_calls(context, calls.items, index, dialect.arguments_as_text));
    share_reasoning(context, message.table);
    return message;
}

/* Mistral's templates take only ids of one length. Kimi's write the id as the call's name, and the
 * model then imitates it. Absent for an id that is fine as it is. */
static jinja_value fitting_id(jinja_context *context, const call_markup *row, jinja_value call,
                              size_t number) {
    jinja_value id = jinja_get(context, call.table, jinja_word("id"));
    jinja_span given = id.kind == JINJA_STRING ? id.text : jinja_span_of("");
    jinja_value function = jinja_get(context, call.table, jinja_word("function"));
    jinja_value name = jinja_get(context, (function.kind == JINJA_DICT ? function : call).table,
                                 jinja_word("name"));
    char digits[32];
    jinja_writer text = {0};
    if (row->id_length > 0 && given.length != row->id_length) {
        snprintf(digits, sizeof digits, "c%0*zu", (int)row->id_length - 1, number);
    } else if (row->name_close && strchr(row->name_close, '#') && name.kind == JINJA_STRING &&
               !jinja_starts_with(given, jinja_span_of(row->name_prefix))) {
        jinja_write(context, &text, jinja_span_of(row->name_prefix));
        jinja_write(context, &text, name.text);
        snprintf(digits, sizeof digits, ":%zu", number);
    } else {
        return (jinja_value){0};
    }
    jinja_write(context, &text, jinja_span_of(digits));
    return jinja_string(jinja_written(&text));
}

/* Gives calls the ids that the template needs, and each result its call's. */
static void renumber_calls(jinja_context *context, jinja_items messages, const call_markup *row) {
    jinja_value renamed = jinja_dict(context);
    size_t number = 0;
    for (size_t i = 0; i < messages.count; i++) {
        jinja_table *message = messages.at[i].table;
        jinja_value answered = jinja_get(context, message, jinja_word("tool_call_id"));
        jinja_value latest =
            answered.kind == JINJA_STRING ? jinja_get(context, renamed.table, answered) : answered;
        if (jinja_given(latest))
            jinja_set(context, message, jinja_word("tool_call_id"), latest);
        jinja_value calls = jinja_get(context, message, jinja_word("tool_calls"));
        if (calls.kind != JINJA_LIST)
            continue;
        jinja_list result = {0};
        for (size_t j = 0; j < calls.items.count; j++) {
            jinja_value call = calls.items.at[j], id = fitting_id(context, row, call, number++);
            jinja_value old = jinja_get(context, call.table, jinja_word("id"));
            if (jinja_given(id) && old.kind == JINJA_STRING)
                jinja_set(context, renamed.table, old, id);
            jinja_append(context, &result,
                         jinja_given(id) ? with_member(context, call, "id", id) : call);
        }
        jinja_set(context, message, jinja_word("tool_calls"),
                  jinja_sequence(JINJA_LIST, jinja_listed(result)));
    }
}

jinja_items chat_normalize(jinja_context *context, jinja_items messages, chat_dialect dialect) {
    jinja_list result = {0};
    for (size_t i = 0; i < messages.count; i++)
        jinja_append(context, &result, normalize_message(context, messages.at[i], i, dialect));
    if (dialect.calls)
        renumber_calls(context, jinja_listed(result), dialect.calls);
    return jinja_listed(result);
}

static bool is_reasoning(jinja_span field) {
    for (size_t i = 0; i < COUNT_OF(reasoning_fields); i++)
        if (jinja_is(field, reasoning_fields[i]))
            return true;
    return false;
}

void chat_mark(jinja_context *context, jinja_value message, jinja_span field, const char *mark) {
    jinja_value text = jinja_get(context, message.table, jinja_string(field));
    jinja_value marked = jinja_concatenate(context, text, jinja_word(mark));
    for (size_t i = 0; i < message.table->count; i++) {
        jinja_entry *entry = &message.table->entries[i];
        if (jinja_same(entry->key.text, field) ||
            (is_reasoning(field) && is_reasoning(entry->key.text) &&
             jinja_equal(context, entry->value, text)))
            entry->value = marked;
    }
}
