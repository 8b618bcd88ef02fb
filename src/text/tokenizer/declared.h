/* Added tokens that the files beside tokenizer.json declare, as AutoTokenizer reads them. */
#ifndef BERTH_TEXT_TOKENIZER_DECLARED_H
#define BERTH_TEXT_TOKENIZER_DECLARED_H

#include "base/json.h"

/* Appends the tokens that `added`, tokenizer.json's list, lacks, in the order in which transformers
 * gives them their ids. */
berth_status declared_tokens_append(json_object *added, const char *folder, berth_error *error);

#endif
