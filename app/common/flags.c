#include "app/common/flags.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"

enum { HELP_COLUMN = 32 };

berth_status parse_switch(const flag *self, const char *text, void *field, berth_error *error) {
    if (text)
        return fail(error, BERTH_INVALID, "%s takes no value, but got \"%s\"", self->name, text);
    *(bool *)field = true;
    return BERTH_OK;
}

berth_status parse_text(const flag *self, const char *text, void *field, berth_error *error) {
    if (!*text)
        return fail(error, BERTH_INVALID, "%s is empty", self->name);
    *(const char **)field = text;
    return BERTH_OK;
}

berth_status parse_size(const flag *self, const char *text, void *field, berth_error *error) {
    return text_to_size(self->name, text, self->least, self->most, field, error);
}

berth_status parse_real(const flag *self, const char *text, void *field, berth_error *error) {
    return text_to_real(self->name, text, self->least, self->most, field, error);
}

berth_status parse_keyword(const flag *self, const char *text, void *field, berth_error *error) {
    return text_to_choice(self->name, text, self->value, field, error);
}

/* Walks a table, with each generating row replaced by the flags that it stands for. */
typedef struct cursor {
    const flag *row;
    size_t generated;
} cursor;

static bool next_flag(cursor *at, flag *found) {
    for (; at->row->generate; *at = (cursor){at->row + 1, 0}) {
        *found = *at->row;
        if (found->generate(at->generated++, found))
            return true;
    }
    *found = *at->row++;
    return found->name != NULL;
}

/* Steps past the values that are words of their own. */
static berth_status parse_values(const flag *row, char ***words, void *field, berth_error *error) {
    const char *word = **words, *equals = strchr(word, '=');
    const char *text = equals ? equals + 1 : NULL;
    if (row->value && !text)
        text = *++*words;
    if (row->value && !text)
        return fail(error, BERTH_INVALID, "%s needs a value: %s", word, row->value);
    for (; row->many && !equals && (*words)[1] && (*words)[1][0] != '-'; text = *++*words)
        TRY(row->parse(row, text, field, error));
    return row->parse(row, text, field, error);
}

static berth_status parse_flag(const flag_group *groups, char ***words, char *settings,
                               berth_error *error) {
    const char *word = **words;
    size_t length = strcspn(word, "=");
    flag row;
    for (const flag_group *group = groups; group->title; group++)
        for (cursor at = {group->flags, 0}; next_flag(&at, &row);)
            if (is_spelling_of(row.name, word, length) || is_spelling_of(row.alias, word, length))
                return parse_values(&row, words, settings + group->offset + row.offset, error);
    return fail(error, BERTH_INVALID, "unknown flag %.*s", (int)length, word);
}

berth_status flags_parse(const flag_group *groups, char **words, void *settings, arguments *found,
                         berth_error *error) {
    *found = (arguments){0};
    for (bool flags_ended = false; *words && !found->wants_help; words++) {
        const char *word = *words;
        if (flags_ended || word[0] != '-') {
            if (found->operand)
                return fail(error, BERTH_INVALID, "unexpected argument \"%s\" after \"%s\"", word,
                            found->operand);
            found->operand = word;
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            found->wants_help = true;
        } else {
            TRY(parse_flag(groups, &words, settings, error));
        }
    }
    return BERTH_OK;
}

void flags_release(const flag_group *groups, void *settings) {
    for (const flag_group *group = groups; group->title; group++)
        for (const flag *row = group->flags; row->name || row->generate; row++)
            if (row->release)
                row->release((char *)settings + group->offset + row->offset);
}

static void print_flag(const flag *row) {
    if (!row->help)
        return;
    int width = printf("  ");
    if (row->alias)
        width += printf("%s, ", row->alias);
    width += printf("%s", row->name);
    if (row->value)
        width += printf(" %s", row->value);
    if (width + 2 > HELP_COLUMN) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s", HELP_COLUMN - width, "", row->help);
    if (row->default_text)
        printf(" (default: %s)", row->default_text);
    putchar('\n');
}

void flags_print_help(const flag_group *groups) {
    for (const flag_group *group = groups; group->title; group++) {
        printf("\n%s:\n", group->title);
        flag row;
        for (cursor at = {group->flags, 0}; next_flag(&at, &row);)
            print_flag(&row);
    }
}
