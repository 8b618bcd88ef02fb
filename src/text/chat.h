/* Chat templates, as transformers' apply_chat_template runs them: what the files behind berth_chat
 * share. Functions that take a context fail by longjmp. */
#ifndef BERTH_TEXT_CHAT_H
#define BERTH_TEXT_CHAT_H

#include "base/buffer.h"
#include "base/json.h"
#include "text/markup.h"

typedef struct chat_template {
    const jinja_template *compiled; /* NULL if there is none, or if it did not compile */
    jinja_span source;
    markup markup;
    berth_error problem; /* why it did not; kept for the renderings that choose it */
} chat_template;

typedef enum chat_purpose { CHAT_DEFAULT, CHAT_TOOL_USE, CHAT_PURPOSES } chat_purpose;

struct berth_chat {
    jinja_context context; /* owns everything below; unused once the handle is open */
    chat_template templates[CHAT_PURPOSES];
    jinja_table special_tokens;
    jinja_table default_kwargs;
    buffer description; /* what berth_chat_describe gives */
};

/* Fills in `description`, once the templates are known (chat_describe.c). `config` is
 * tokenizer_config.json, or NULL, and is changed. */
berth_status chat_describe(berth_chat *chat, json_object *config, berth_error *error);

/* True for a template's variable that only a field of the request may set. */
bool chat_is_request_field(jinja_span name);

/* The template for a request with or without tools. It may be one that did not compile. */
static inline const chat_template *chat_choose(const berth_chat *chat, bool has_tools) {
    const chat_template *chosen = &chat->templates[has_tools ? CHAT_TOOL_USE : CHAT_DEFAULT];
    return chosen->problem.status == BERTH_NOT_FOUND ? &chat->templates[CHAT_DEFAULT] : chosen;
}

/* ---- JSON as template values (chat_json.c) --------------------------------------------------- */

/* Copies `object` into the arena. `source` names it in messages. */
jinja_value chat_from_json(jinja_context *context, json_object *object, const char *source);

/* The dict that `text` spells. If it is not a JSON object, the result is absent and
 * `context->error` says why. */
jinja_value chat_parse_json(jinja_context *context, jinja_span text, const char *source);

/* Gives nothing unless the text is a JSON object in the strict sense. */
jinja_value chat_parse_arguments(jinja_context *context, jinja_span text);

/* Absent if `dict` has no such key or holds none there. It must be one of `kinds` otherwise, which
 * `expected` puts in words; `where` goes before the key in the message. */
jinja_value chat_member(jinja_context *context, jinja_value dict, const char *where,
                        const char *key, int kinds, const char *expected);

/* ---- Messages (chat_messages.c) -------------------------------------------------------------- */

typedef struct chat_dialect {
    bool knows_developer;     /* otherwise that role becomes `system` */
    bool arguments_as_text;   /* a tool call's arguments are JSON text instead of a dict */
    const call_markup *calls; /* or NULL */
} chat_dialect;

/* Turns messages as an API sends them into new dicts, in the shapes that templates expect. */
jinja_items chat_normalize(jinja_context *context, jinja_items messages, chat_dialect dialect);

/* Appends `mark` to a string in a normalised message, and to its copies under other names. */
void chat_mark(jinja_context *context, jinja_value message, jinja_span field, const char *mark);

#endif
