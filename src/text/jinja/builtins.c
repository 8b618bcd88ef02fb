#include "text/jinja/builtins.h"

static const struct method_set {
    int owners;
    const jinja_builtin *rows;
    const char *hidden;  /* the sandbox makes these undefined, even if a dict has such a key */
    const char *refused; /* Python has these too, so they must not pass for undefined */
} method_sets[] = {
    {JINJA_KIND(DICT), jinja_dict_methods, "clear pop popitem setdefault update", "fromkeys"},
    {JINJA_KIND(STRING), jinja_string_methods, "",
     "casefold center encode expandtabs format_map isascii isdecimal isidentifier isnumeric "
     "isprintable istitle ljust maketrans rjust swapcase translate zfill"},
    {JINJA_ARRAYS, jinja_array_methods, "", "copy"},
    {JINJA_KIND(RANGE), jinja_array_methods, "", "start step stop"},
    {JINJA_KIND(LOOP), jinja_loop_methods, "", "changed"},
    {JINJA_NUMBERS, NULL, "",
     "as_integer_ratio bit_count bit_length conjugate denominator from_bytes fromhex hex imag "
     "is_integer numerator real to_bytes"},
    {JINJA_KIND(MACRO), NULL, "", "arguments caller catch_kwargs catch_varargs name"},
};

static const char refused_globals[] = "cycler joiner lipsum self";

static jinja_span take_word(const char **words) {
    jinja_span word = {*words, (size_t)(strchrnul(*words, ' ') - *words)};
    *words += word.length + (word.data[word.length] == ' ');
    return word;
}

static bool has_word(const char *words, jinja_span name) {
    while (*words)
        if (jinja_same(take_word(&words), name))
            return true;
    return false;
}

static const jinja_builtin *find_row(const jinja_builtin *row, jinja_span name) {
    for (; row && row->name; row++)
        if (name.length && name.data[0] == row->name[0] && jinja_is(name, row->name))
            return row;
    return NULL;
}

const jinja_builtin *jinja_find_filter(jinja_span name) {
    const jinja_builtin *row = find_row(jinja_scalar_filters, name);
    return row ? row : find_row(jinja_sequence_filters, name);
}

const jinja_builtin *jinja_find_test(jinja_span name) {
    return find_row(jinja_tests, name);
}

jinja_value jinja_find_global(jinja_context *context, jinja_span name) {
    if (has_word(refused_globals, name))
        jinja_refuse(context, "'%.*s'", JINJA_QUOTE(name));
    const jinja_builtin *row = find_row(jinja_globals, name);
    return (jinja_value){.kind = row ? JINJA_FUNCTION : JINJA_ABSENT, .function = {row, NULL}};
}

jinja_value jinja_find_method(jinja_context *context, jinja_value owner, jinja_span name) {
    const struct method_set *set = method_sets;
    while (!jinja_among(owner, set->owners))
        if (++set == method_sets + COUNT_OF(method_sets))
            return (jinja_value){0};
    const jinja_builtin *row = find_row(set->rows, name);
    jinja_spend_bytes(context, strlen(set->hidden) + strlen(set->refused));
    /* A safe string's methods escape their arguments and mark their results, each in its way. */
    if ((row && owner.safe) || (!row && has_word(set->refused, name)))
        jinja_refuse(context, "'%.*s' of %s", JINJA_QUOTE(name),
                     owner.safe ? "a string marked by `safe`" : jinja_describe(owner));
    if (!row)
        return has_word(set->hidden, name) ? jinja_undefined(name) : (jinja_value){0};
    jinja_value *self = jinja_allocate(context, 1, sizeof *self);
    *self = owner;
    return (jinja_value){.kind = JINJA_FUNCTION, .function = {row, self}};
}

static void bind(jinja_context *context, const char *parameters, jinja_call *call) {
    const jinja_arguments *arguments = call->arguments;
    const char *rest = parameters;
    size_t used = 0;
    for (size_t i = 0; *rest && i < JINJA_MAX_PARAMETERS; i++) {
        jinja_span name = take_word(&rest);
        bool optional = name.data[name.length - 1] == '?';
        name.length -= optional;
        call->at[i] = i < arguments->positional.count
                          ? arguments->positional.at[i]
                          : jinja_get(context, &arguments->named, jinja_string(name));
        if (!optional && !jinja_given(call->at[i]))
            jinja_fail(context, "%s needs the argument '%.*s'", call->name, JINJA_QUOTE(name));
        used += jinja_given(call->at[i]);
    }
    size_t given = arguments->positional.count + arguments->named.count;
    if (used != given)
        jinja_fail(context, "%s(%s) has parameters for only %zu of these %zu arguments", call->name,
                   parameters, used, given);
}

jinja_value jinja_invoke(jinja_context *context, const jinja_builtin *builtin, jinja_value self,
                         const jinja_arguments *arguments) {
    jinja_call call = {
        .name = builtin->name, .variant = builtin->variant, .self = self, .arguments = arguments};
    if (builtin->parameters[0] != '*')
        bind(context, builtin->parameters, &call);
    jinja_spend(context, JINJA_MAX_PARAMETERS);
    jinja_enter(context); /* `map` can call itself */
    jinja_value result = builtin->function(context, &call);
    jinja_leave(context);
    return result;
}

int64_t jinja_integer_or(jinja_context *context, const jinja_call *call, size_t index,
                         int64_t fallback) {
    return jinja_among(call->at[index], JINJA_NOTHING)
               ? fallback
               : jinja_expect_integer(context, call->at[index], call->name);
}
