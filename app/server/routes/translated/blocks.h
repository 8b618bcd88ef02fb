/* An answer as a list of blocks: reasoning, text and tool calls. These are Anthropic's content
 * blocks and OpenAI's output items. Their clients expect each to end before the next begins. */
#ifndef BERTH_SERVER_ROUTES_TRANSLATED_BLOCKS_H
#define BERTH_SERVER_ROUTES_TRANSLATED_BLOCKS_H

#include "app/server/routes/generate/delta.h"

typedef enum block_kind { BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL } block_kind;

/* A range of the answer's reasoning, of its content, or of one call's arguments. */
typedef struct block {
    block_kind kind;
    size_t index; /* among the blocks */
    size_t call;  /* among the streamed calls */
    size_t start, end;
} block;

/* Starts zeroed, and lasts as long as the job. The owner frees `blocks`. */
typedef struct block_list {
    buffer blocks;
    size_t reasoning, content, calls; /* how much of the answer they cover */
} block_list;

/* What a dialect needs to write one delta. */
typedef struct block_writer {
    buffer *out;
    const choice_delta *delta;
    block_list *list;
    berth_answer answer;
} block_writer;

/* A stream's events. `grow` is for the block's text from `start` on. */
typedef struct block_events {
    void (*begin)(const block_writer *writer, const block *begun);
    void (*grow)(const block_writer *writer, const block *grown, size_t start);
    void (*end)(const block_writer *writer, const block *ended);
} block_events;

/* Sets the writer's `answer`, and adds what is new in it to the list. `events` is NULL for a whole
 * reply. An answer that has ended has at least one block. */
berth_status blocks_advance(block_writer *writer, const block_events *events, berth_error *error);

size_t block_count(const block_list *list);
block *block_at(const block_list *list, size_t index);

/* Whether the block is the last of an answer that did not end by itself. */
bool block_was_cut(const block_writer *writer, const block *which);

/* The block's text from `start` on, and a call's id. `prefix` must need no escapes. */
void member_block_text(const block_writer *writer, const char *key, const block *which,
                       size_t start);
void member_call_id(const block_writer *writer, const char *key, const char *prefix,
                    const block *call);

/* What the request asked for to train on, under the names of a chat's reply, and the versions of
 * the weights. For an answer that has ended. */
void member_episode(const block_writer *writer, bool with_logprobs);

/* A named event, whose JSON has the name as its `type`. Members go between the two. */
void event_begin(buffer *out, const char *name);
void event_end(buffer *out);

#endif
