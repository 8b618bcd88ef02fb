/* Added tokens, which are cut out of the text before the model sees it. */
#ifndef BERTH_TEXT_TOKENIZER_ADDED_H
#define BERTH_TEXT_TOKENIZER_ADDED_H

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/vocabulary.h"

typedef struct added_token {
    char *text; /* what to look for: the content, normalized if the token is */
    size_t length;
    int32_t id;
    uint32_t position; /* in the file's list */
    bool strip_left, strip_right, single_word;
} added_token;

typedef struct added_set {
    added_token *tokens; /* sorted by text, so that those with one prefix are neighbours */
    size_t count;
    bool first_bytes[256];
} added_set;

typedef struct added_tokens {
    added_set raw;        /* found in the caller's text */
    added_set normalized; /* found in what the normalizer makes of the rest */
} added_tokens;

/* Fills a zeroed struct, which must be freed even after a failure, and gives the new tokens their
 * places in `tokens`. */
berth_status added_read(added_tokens *self, json_object *list, vocabulary *tokens,
                        const pipeline *normalizer, berth_error *error);

/* The steps of that, for tokens from elsewhere: room for `count`, each token, and their order.
 * The second takes the bytes of `text`, which is not empty. */
berth_status added_create(added_tokens *self, size_t count, berth_error *error);
berth_status added_insert(added_set *set, added_token token, buffer *text, berth_error *error);
void added_sort(added_tokens *self);

void added_free(added_tokens *self);

typedef berth_status (*added_sink)(void *context, int32_t id);

/* Finds tokens leftmost first and then longest. In order, gives their ids to `take`, with the
 * context of `rest`, and feeds the text between them to `rest`. */
berth_status added_split(const added_set *set, text_piece piece, added_sink take,
                         pipeline_run *rest);

#endif
