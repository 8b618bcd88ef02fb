/* Every kind of constraint becomes one structural tag: xgrammar's JSON language of formats, in
 * which schemas, regexes, grammars and literal text nest. These write formats as text. */
#ifndef BERTH_GRAMMAR_TAG_H
#define BERTH_GRAMMAR_TAG_H

#include "grammar/schema.h"
#include "text/markup.h"
#include "text/tokenizer/unicode.h"

enum { MOST_CONSTRAINT_BYTES = 1 << 20 };

/* The format for vLLM's structured_outputs. `*is_tag` says that it was a structural tag already. */
berth_status tag_write_constraint(buffer *out, const char *structured_outputs, bool *is_tag,
                                  berth_error *error);

/* Each of these starts with a comma if it needs one. NULL is the empty text. */
void tag_write_text(buffer *out, const char *text);
void tag_write_regex(buffer *out, const char *pattern);
void tag_write_schema(buffer *out, json_object *schema);

/* Any text in which none of the marks begins, as far as mark_head goes. Some may be NULL. */
void tag_write_text_without(buffer *out, const char *const *marks, size_t count);

/* `type` is "sequence" or "or". */
void tag_open_list(buffer *out, const char *type);
void tag_close_list(buffer *out);

/* Opens an "or" whose first choice is the empty text. */
void tag_open_optional(buffer *out);

/* Within a sequence: the rest of the reasoning, and the blank lines after it. None of `calls`,
 * which may be NULL, begins in it. */
void tag_write_reasoning(buffer *out, const reasoning_markup *row, bool is_open,
                         const call_markup *calls);

/* The whole tag for a format, with its schemas rewritten. The caller frees `*tag`. */
berth_status tag_finish(const buffer *format, schema_work *work, char **tag, berth_error *error);

#endif
