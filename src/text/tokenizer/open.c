/* Opens a folder's tokenizer, from tokenizer.json or else tiktoken.model, and finds its EOS token.
 */
#include <stdlib.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "base/system.h"
#include "text/tokenizer.h"
#include "text/tokenizer/declared.h"
#include "text/tokenizer/document.h"
#include "text/tokenizer/kimi.h"

static berth_status read_parts(berth_tokenizer *self, json_object *root, json_object *model,
                               json_object *added, berth_error *error) {
    TRY(bpe_check_type(model, error));
    TRY(pipeline_read(root, &self->normalizer, &self->pre_tokenizer, error));
    TRY(decoder_rules_read(&self->decoder, root, error));
    TRY(vocabulary_read(&self->vocabulary, model, json_length(added), error));
    TRY(bpe_read(&self->model, model, &self->vocabulary, error));
    TRY(added_read(&self->added, added, &self->vocabulary, &self->normalizer, error));
    self->bound = length_bound_of(self);
    return post_processor_read(&self->post_processor, root, &self->vocabulary, error);
}

static berth_status read_tokenizer(berth_tokenizer *self, const char *folder, berth_error *error) {
    char path[PATH_MAX];
    json_object *root = NULL;
    TRY(path_join(path, folder, "tokenizer.json", error));
    TRY(document_load(path, &root, error));
    json_reader reader = {.source = path, .error = error};
    reader_require(&reader, root, "model");
    json_object *model = reader_object(&reader, root, "model");
    json_object *added = reader_array(&reader, root, "added_tokens");
    added = added ? json_object_get(added) : json_object_new_array();
    berth_status status = reader.status;
    if (status == BERTH_OK)
        status = added ? declared_tokens_append(added, folder, error)
                       : fail_memory(error, "the added tokens");
    if (status == BERTH_OK) {
        status = read_parts(self, root, model, added, error);
        if (status != BERTH_OK)
            error_prefix(error, "%s", path);
    }
    json_object_put(added);
    json_object_put(root);
    return status;
}

/* Leaves `end_token` alone if the file is absent or names none. */
static berth_status read_end_token(berth_tokenizer *self, const char *folder, const char *name,
                                   berth_error *error) {
    char path[PATH_MAX];
    json_object *root = NULL;
    TRY(path_join(path, folder, name, error));
    berth_status status = document_load(path, &root, error);
    if (status != BERTH_OK)
        return status == BERTH_NOT_FOUND ? BERTH_OK : status;

    json_reader reader = {.source = path, .error = error};
    json_object *token = json_member(root, "eos_token");
    json_object *content =
        json_object_is_type(token, json_type_object) ? json_member(token, "content") : token;
    buffer text = {0};
    if (json_object_is_type(content, json_type_string))
        self->end_token = vocabulary_find(&self->vocabulary,
                                          document_text(&text, json_object_get_string(content)));
    else if (token)
        reader_fail(&reader, BERTH_INVALID,
                    "eos_token is %.60s, but must be a string, an object with content, or null",
                    json_object_to_json_string(token));
    if (text.failed)
        reader_fail(&reader, BERTH_NO_MEMORY, "out of memory for eos_token");
    buffer_free(&text);
    json_object_put(root);
    return reader.status;
}

static berth_status read_folder(berth_tokenizer *self, const char *folder, berth_error *error) {
    static const char *const configs[] = {"tokenizer_config.json", "special_tokens_map.json"};
    berth_status status = read_tokenizer(self, folder, error);
    if (status == BERTH_NOT_FOUND)
        status = kimi_read(self, folder, error);
    TRY(status);
    self->end_token = NO_TOKEN;
    for (size_t i = 0; i < COUNT_OF(configs) && self->end_token == NO_TOKEN; i++)
        TRY(read_end_token(self, folder, configs[i], error));
    return BERTH_OK;
}

berth_status berth_tokenizer_open(const char *folder, berth_tokenizer **tokenizer,
                                  berth_error *error) {
    if (!folder || !tokenizer)
        return fail(error, BERTH_INVALID, "berth_tokenizer_open needs a folder and a result");
    *tokenizer = NULL;
    berth_tokenizer *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "the tokenizer");
    berth_status status = read_folder(self, folder, error);
    if (status == BERTH_OK)
        *tokenizer = self;
    else
        berth_tokenizer_close(self);
    /* The JSON tree was many times larger than what is kept, in small blocks that glibc would hold
     * on to while the engine sleeps. */
    trim_heap();
    return status;
}

void berth_tokenizer_close(berth_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    post_processor_free(&tokenizer->post_processor);
    bpe_free(&tokenizer->model);
    pipeline_free(&tokenizer->pre_tokenizer);
    pipeline_free(&tokenizer->normalizer);
    added_free(&tokenizer->added);
    vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer);
}

int32_t tokenizer_end_token(const berth_tokenizer *tokenizer) {
    return tokenizer->end_token;
}
