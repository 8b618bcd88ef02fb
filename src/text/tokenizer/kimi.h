/* The tokenizer of Kimi and Moonlight. They publish tiktoken's ranks and a Python class, whose
 * constants are restated here, since Berth runs no code from a model's folder. */
#ifndef BERTH_TEXT_TOKENIZER_KIMI_H
#define BERTH_TEXT_TOKENIZER_KIMI_H

#include "text/tokenizer/parts.h"

/* Fills a zeroed tokenizer from tiktoken.model and tokenizer_config.json. BERTH_NOT_FOUND, with
 * nothing filled in, if either is absent or the second names another class. */
berth_status kimi_read(berth_tokenizer *self, const char *folder, berth_error *error);

#endif
