/* Berth: Mixture-of-Experts inference on weights that change while it runs.
 *
 * A call that can fail returns a status and, if `error` is not NULL, describes the failure there.
 * Nothing passed in is kept after the call returns, unless its comment says so.
 * A struct that starts with `size` may gain fields in later releases: set `size` to its sizeof.
 * Every call may come from any thread. A handle must not be used during or after its close. */
#ifndef BERTH_H
#define BERTH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BERTH_API __attribute__((visibility("default")))

typedef enum berth_status {
    BERTH_OK,
    BERTH_INVALID,     /* a bad argument, file or tensor */
    BERTH_UNSUPPORTED, /* well formed, but not something that Berth runs */
    BERTH_NOT_FOUND,   /* no such file or tensor */
    BERTH_IO,          /* a read or a write failed */
    BERTH_NO_MEMORY,
    BERTH_INCOMPLETE, /* tensors are missing; an update must write them first */
    BERTH_CONFLICT,   /* not possible in the engine's present state */
    BERTH_BUSY        /* the queue is full; try again later */
} berth_status;

typedef struct berth_error {
    berth_status status;
    char message[1020];
} berth_error;

typedef enum berth_dtype {
    BERTH_DTYPE_AUTO,
    BERTH_BFLOAT16,
    BERTH_FLOAT16,
    BERTH_FLOAT32
} berth_dtype;

/* This library's release, as "major.minor.patch". */
BERTH_API const char *berth_version(void);

/* Frees memory that a call below handed over. */
BERTH_API void berth_free(void *memory);

/* ---- Text ---------------------------------------------------------------------------------- */

typedef struct berth_tokenizer berth_tokenizer;

/* Reads tokenizer.json and tokenizer_config.json of a model folder. */
BERTH_API berth_status berth_tokenizer_open(const char *folder, berth_tokenizer **tokenizer,
                                            berth_error *error);
BERTH_API void berth_tokenizer_close(berth_tokenizer *tokenizer);

/* Encodes UTF-8 text; the caller frees `*tokens`. `add_special` adds what the tokenizer's
 * post-processor adds, such as BOS. Leave it off for rendered chats, which carry their own. */
BERTH_API berth_status berth_encode(const berth_tokenizer *tokenizer, const char *text,
                                    size_t length, bool add_special, int32_t **tokens,
                                    size_t *count, berth_error *error);

/* Decodes to valid, NUL-terminated UTF-8; the caller frees `*text`. An id that the tokenizer does
 * not have decodes to nothing. */
BERTH_API berth_status berth_decode(const berth_tokenizer *tokenizer, const int32_t *tokens,
                                    size_t count, bool skip_special, char **text, size_t *length,
                                    berth_error *error);

typedef struct berth_chat berth_chat;

/* Reads the chat templates of a model folder, and the special tokens that they may name.
 * A model without a template opens too. */
BERTH_API berth_status berth_chat_open(const char *folder, berth_chat **chat, berth_error *error);
BERTH_API void berth_chat_close(berth_chat *chat);

/* Renders the model's chat template; the caller frees `*text`. `json` is an object with
 * `messages`, and optionally `tools`, `documents`, `add_generation_prompt` (default true),
 * `continue_final_message`, `chat_template` and `chat_template_kwargs`.
 * BERTH_NOT_FOUND if the model has no template and none is given. */
BERTH_API berth_status berth_chat_render(const berth_chat *chat, const char *json,
                                         size_t json_length, char **text, size_t *length,
                                         berth_error *error);

#ifdef __cplusplus
}
#endif

#endif
