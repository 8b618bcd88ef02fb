/* Builds a chat's messages from the items or blocks of another API. Those spread one turn of the
 * assistant over several, where a chat has one message with reasoning, content and calls. */
#ifndef BERTH_SERVER_ROUTES_TRANSLATED_TURNS_H
#define BERTH_SERVER_ROUTES_TRANSLATED_TURNS_H

#include "app/server/routes/translated/translation.h"

/* Whether the last message has that role. */
bool turn_is(const translation *self, const char *role);

/* Each starts a message. The second does so only if the last one has another role, and the third
 * for the result of a call. */
void turn_begin(translation *self, const char *role);
void turn_continue(translation *self, const char *role);
void turn_begin_result(translation *self, const char *call_id);

/* These add to the last message. Each `text` is a JSON string. */
void turn_add_text(translation *self, json_object *text);
void turn_add_reasoning(translation *self, json_object *text);
void turn_add_call(translation *self, const char *id, json_object *named, json_object *arguments);

/* Makes the messages the body's. */
void turns_finish(translation *self);

#endif
