/* The turns of a chat so far, and the prompt that asks for the next answer. */
#ifndef BERTH_CLI_CONVERSATION_H
#define BERTH_CLI_CONVERSATION_H

#include "base/buffer.h"
#include "base/json.h"
#include "berth.h"

typedef struct conversation {
    const berth_tokenizer *tokenizer;
    berth_chat *chat;      /* NULL for plain completion */
    json_object *messages; /* the system message if any, then questions and answers in turn */
    size_t first_turn;     /* the index of the oldest question */
} conversation;

typedef struct prompt {
    int32_t *tokens;
    size_t count;
    berth_parser *parser;   /* for its answer; NULL for plain text */
    size_t forgotten_turns; /* to make it fit */
    bool lacks_template;    /* one was wanted, but it is plain text */
} prompt;

void prompt_release(prompt *self);

/* Uses a chat template, unless `template` is NULL or there is none. `system` may be NULL. Set
 * `tokenizer` before the first question, and close `self` even after a failure. */
berth_status conversation_open(conversation *self, const char *folder,
                               const berth_chat_options *template, const char *system,
                               berth_error *error);
void conversation_close(conversation *self);

/* Adds a question, and gives the prompt for its answer. The oldest turns are forgotten until `room`
 * of the `context` tokens are left, or none remain. A failure leaves the conversation as it was. */
berth_status conversation_ask(conversation *self, const char *question, size_t length,
                              size_t context, size_t room, prompt *next, berth_error *error);

berth_status conversation_add_answer(conversation *self, const buffer *content,
                                     const buffer *reasoning, berth_error *error);

#endif
