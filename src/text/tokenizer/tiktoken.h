/* tiktoken's file of ranks. Each line has a token's bytes in base64, and its rank, which is also
 * its id. */
#ifndef BERTH_TEXT_TOKENIZER_TIKTOKEN_H
#define BERTH_TEXT_TOKENIZER_TIKTOKEN_H

#include "text/tokenizer/vocabulary.h"

/* As vocabulary_read. The tokens get their byte-level spellings, and ids from 0 without a gap. */
berth_status tiktoken_read(vocabulary *tokens, const char *path, size_t added_count,
                           berth_error *error);

#endif
