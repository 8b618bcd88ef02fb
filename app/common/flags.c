#include "app/common/flags.h"

#include <stdio.h>
#include <string.h>

#include "app/common/output.h"
#include "base/error.h"

enum { HELP_COLUMN = 32, LONGEST_NAME = 255 };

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

typedef struct parser {
    const flag_group *groups;
    char **word; /* the last that has been read */
    char *settings;
    arguments *found;
    berth_error *error;
    berth_status status;
} parser;

static void add_problem(parser *self, const berth_error *problem) {
    if (self->status != BERTH_OK)
        notice("%s", self->error->message);
    *self->error = *problem;
    self->status = problem->status;
}

static bool value_follows(const parser *self) {
    return self->word[1] && self->word[1][0] != '-';
}

static berth_status take_operand(parser *self, const char *word, berth_error *error) {
    if (self->found->operand)
        return fail(error, BERTH_INVALID, "unexpected argument \"%s\" after \"%s\"", word,
                    self->found->operand);
    self->found->operand = word;
    return BERTH_OK;
}

static bool is_named(const flag *row, const char *name) {
    return is_spelling_of(row->name, name, strlen(name)) ||
           is_spelling_of(row->alias, name, strlen(name));
}

static bool is_form_of(const flag *row, const char *name) {
    size_t dashes = strlen("--"), prefix = strlen("--no-");
    if (!row->has_forms)
        return false;
    if (row->value)
        return strcmp(row->value, "JSON") == 0 &&
               is_spelling_of(row->name, name, strcspn(name, "."));
    return strlen(name) > prefix && is_spelling_of("--no-", name, prefix) && row->name[1] == '-' &&
           is_spelling_of(row->name + dashes, name + prefix, strlen(name + prefix));
}

/* Gives the flag's field, or NULL. */
static void *find_flag(const parser *self, bool (*matches)(const flag *, const char *),
                       const char *name, flag *row) {
    for (const flag_group *group = self->groups; group->title; group++)
        for (cursor at = {group->flags, 0}; next_flag(&at, row);)
            if (matches(row, name))
                return self->settings + group->offset + row->offset;
    return NULL;
}

/* True if the operand has been given, or if a later flag gives it. */
static bool has_other_operand(const parser *self) {
    for (char **word = self->word + 1; *word && !self->found->operand; word++) {
        char name[LONGEST_NAME + 1];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*word, "="), *word);
        flag row;
        if (name[0] == '-' && find_flag(self, is_named, name, &row) && row.is_operand)
            return true;
    }
    return self->found->operand != NULL;
}

/* Steps past the values that are words of their own. */
static berth_status parse_values(parser *self, const flag *row, void *field, berth_error *error) {
    const char *word = *self->word, *equals = strchr(word, '=');
    const char *text = equals ? equals + 1 : NULL;
    if (row->value && !text && !self->word[1])
        return fail(error, BERTH_INVALID, "%s needs a value: %s", word, row->value);
    if (row->value && !text)
        text = *++self->word;
    if (row->is_operand)
        return take_operand(self, text, error);
    berth_status status = row->parse(row, text, field, error);
    bool takes_more = row->many && !equals && (!row->yields_to_operand || has_other_operand(self));
    while (takes_more && value_follows(self)) {
        text = *++self->word;
        if (status == BERTH_OK)
            status = row->parse(row, text, field, error);
    }
    return status;
}

static berth_status parse_flag(parser *self, berth_error *error) {
    const char *word = *self->word;
    size_t length = strcspn(word, "=");
    char name[LONGEST_NAME + 1];
    snprintf(name, sizeof name, "%.*s", (int)length, word);
    flag row;
    void *field = find_flag(self, is_named, name, &row);
    if (!field && length <= LONGEST_NAME) {
        field = find_flag(self, is_form_of, name, &row);
        row.name = name;
    }
    if (field)
        return parse_values(self, &row, field, error);
    while (!word[length] && value_follows(self)) /* probably its own, so no further problem */
        self->word++;
    return fail(error, BERTH_INVALID, "unknown flag %s", name);
}

static void check_against_operand(parser *self) {
    berth_error problem;
    for (const flag_group *group = self->groups; group->title; group++)
        for (const flag *row = group->flags; row->name || row->generate; row++)
            if (row->check && row->check(self->settings + group->offset + row->offset,
                                         self->found->operand, &problem) != BERTH_OK)
                add_problem(self, &problem);
}

berth_status flags_parse(const flag_group *groups, char **words, void *settings, arguments *found,
                         berth_error *error) {
    *found = (arguments){0};
    parser self = {groups, words, settings, found, error, BERTH_OK};
    for (bool flags_ended = false; *self.word && !found->wants_help; self.word++) {
        const char *word = *self.word;
        berth_error problem;
        berth_status status = BERTH_OK;
        if (flags_ended || word[0] != '-')
            status = take_operand(&self, word, &problem);
        else if (strcmp(word, "--") == 0)
            flags_ended = true;
        else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
            found->wants_help = true;
        else
            status = parse_flag(&self, &problem);
        if (status != BERTH_OK)
            add_problem(&self, &problem);
    }
    if (found->operand)
        check_against_operand(&self);
    return self.status;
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
