#include "text/tokenizer/kimi.h"

#include <stdio.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/parse.h"
#include "base/sizes.h"
#include "text/tokenizer/document.h"
#include "text/tokenizer/tiktoken.h"

#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"

/* clang-format off */
static const char words[] =
    "[\\p{Han}]+"
    "|" LEAD UPPER "*" LOWER "+" CONTRACTION
    "|" LEAD UPPER "+" LOWER "*" CONTRACTION
    "|\\p{N}{1,3}"
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
    "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
/* clang-format on */

/* The class hands tiktoken only so many characters at once, and the ids show where it has cut. */
enum { LONGEST_PIECE = 400000, LONGEST_RUN = 25000 };

/* The ids after the ranks. Those that tokenizer_config.json leaves out are <|reserved_token_ID|>.
 */
enum { RESERVED_IDS = 256 };

/* Other models have a tiktoken.model too, and even a class of this name, with other patterns. */
static bool names_class(json_object *config) {
    json_object *classes = json_member(json_member(config, "auto_map"), "AutoTokenizer");
    json_object *named = json_length(classes) > 0 ? json_object_array_get_idx(classes, 0)
                                                  : json_member(config, "tokenizer_class");
    const char *name = named ? json_object_get_string(named) : "";
    if (strstr(name, "--")) /* after the repository that holds the code */
        name = strstr(name, "--") + strlen("--");
    return strcmp(name, "tokenization_kimi.TikTokenTokenizer") == 0 ||
           strcmp(name, "tokenization_moonshot.TikTokenTokenizer") == 0 ||
           strcmp(name, "TikTokenTokenizer") == 0;
}

static berth_status add_steps(berth_tokenizer *self, berth_error *error) {
    json_reader reader = {.source = "Kimi's pattern", .error = error};
    pipeline_step cut = {
        .kind = STEP_CUT, .longest_piece = LONGEST_PIECE, .longest_run = LONGEST_RUN};
    pipeline_step split = {.kind = STEP_SPLIT,
                           .pattern = pattern_compile(&reader, (span){words, sizeof words - 1})};
    self->normalizer = (pipeline){.steps = {cut}, .count = 1};
    self->pre_tokenizer = (pipeline){.steps = {split, {.kind = STEP_SPELL_BYTES}}, .count = 2};
    self->decoder = (decoder_rules){.byte_level = true, .space_mark = -1};
    return reader.status;
}

/* The token is found by its content, and decodes to the bytes of that. */
static berth_status add_token(berth_tokenizer *self, added_set *set, const char *string, size_t id,
                              json_reader *reader) {
    vocabulary *tokens = &self->vocabulary;
    buffer content = {0}, spelling = {0};
    span text = document_text(&content, string);
    int32_t other = vocabulary_find(tokens, text);
    if (content.failed || !buffer_reserve(&spelling, 2 * text.length))
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for its content");
    else if (text.length == 0)
        reader_fail(reader, BERTH_INVALID, "content is empty");
    else if (other != NO_TOKEN && !tokens->entries[other].in_model)
        reader_fail(reader, BERTH_INVALID, "\"%.60s\" is the content of id %d too", string, other);
    vocabulary_add(tokens, reader, text, (int32_t)id, false);
    berth_status status = reader->status;
    if (status == BERTH_OK) {
        pipeline_spell_bytes(text, &spelling);
        status =
            vocabulary_set_normalized(tokens, (int32_t)id, text, span_of(&spelling), reader->error);
    }
    if (status == BERTH_OK)
        status = added_insert(set, (added_token){.id = (int32_t)id}, &content, reader->error);
    buffer_free(&content);
    buffer_free(&spelling);
    return status;
}

static berth_status read_named_token(berth_tokenizer *self, const char *key, json_object *entry,
                                     berth_error *error) {
    static const char *const flags[] = {"lstrip", "rstrip", "single_word"};
    const vocabulary *tokens = &self->vocabulary;
    char place[64];
    snprintf(place, sizeof place, "added_tokens_decoder.%.20s", key);
    json_reader reader = {.source = place, .error = error};
    uint64_t id = 0;
    if (!read_digits(key, strlen(key), &id) || id < tokens->model_count || id >= tokens->id_limit)
        reader_fail(&reader, BERTH_INVALID,
                    "the id must be from %zu to %zu, since tiktoken.model has %zu ranks",
                    tokens->model_count, tokens->id_limit - 1, tokens->model_count);
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (reader_boolean(&reader, entry, flags[i], false))
            reader_fail(&reader, BERTH_UNSUPPORTED,
                        "%s is true, but Berth does not run that with tiktoken.model", flags[i]);
    const char *content = document_string(&reader, entry, "content");
    bool special = reader_boolean(&reader, entry, "special", false);
    TRY(reader.status);
    TRY(add_token(self, &self->added.raw, content, id, &reader));
    self->vocabulary.entries[id].special = special;
    return BERTH_OK;
}

/* transformers finds the named tokens before the class cuts the text, and tiktoken the reserved
 * ones after. */
static berth_status read_added_tokens(berth_tokenizer *self, json_object *named,
                                      berth_error *error) {
    const vocabulary *tokens = &self->vocabulary;
    TRY(added_create(&self->added, tokens->id_limit - tokens->model_count, error));
    json_object_iter member;
    if (named) {
        json_object_object_foreachC(named, member) {
            TRY(read_named_token(self, member.key, member.val, error));
        }
    }
    size_t end = tokens->model_count + RESERVED_IDS;
    for (size_t id = tokens->model_count; id < end; id++) {
        char content[48];
        snprintf(content, sizeof content, "<|reserved_token_%zu|>", id);
        json_reader reader = {.source = "a reserved token", .error = error};
        if (!tokens->entries[id].present)
            TRY(add_token(self, &self->added.normalized, content, id, &reader));
    }
    /* Tokens that were added in fine-tuning follow at once. A gap means that ranks are missing. */
    for (size_t id = end + 1; id < tokens->id_limit; id++)
        if (tokens->entries[id].present && !tokens->entries[id - 1].present)
            return fail(error, BERTH_INVALID,
                        "added_tokens_decoder has the id %zu but not %zu, and tiktoken.model has "
                        "only %zu ranks",
                        id, id - 1, tokens->model_count);
    added_sort(&self->added);
    return BERTH_OK;
}

static void mark_special(vocabulary *tokens, json_object *token) {
    json_object *content = json_member(token, "content");
    const char *text = json_object_get_string(content ? content : token);
    int32_t id = text ? vocabulary_find(tokens, (span){text, strlen(text)}) : NO_TOKEN;
    if (id != NO_TOKEN && !tokens->entries[id].in_model)
        tokens->entries[id].special = true;
}

static void mark_special_tokens(vocabulary *tokens, json_object *config) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "pad_token"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        mark_special(tokens, json_member(config, roles[i]));
    json_object *more = json_member(config, "additional_special_tokens");
    for (size_t i = 0; i < json_length(more); i++)
        mark_special(tokens, json_object_array_get_idx(more, i));
}

static berth_status about(const char *path, berth_status status, berth_error *error) {
    if (status != BERTH_OK)
        error_prefix(error, "%s", path);
    return status;
}

static berth_status read_parts(berth_tokenizer *self, const char *ranks_path,
                               const char *config_path, json_object *config, berth_error *error) {
    if (!names_class(config))
        return fail(error, BERTH_NOT_FOUND, "%s does not name Kimi's tokenizer", config_path);
    json_reader reader = {.source = config_path, .error = error};
    json_object *named = reader_object(&reader, config, "added_tokens_decoder");
    TRY(reader.status);
    size_t added_count = RESERVED_IDS + (named ? (size_t)json_object_object_length(named) : 0);
    TRY(tiktoken_read(&self->vocabulary, ranks_path, added_count, error));
    TRY(about(ranks_path, bpe_from_ranks(&self->model, &self->vocabulary, error), error));
    TRY(about(config_path, read_added_tokens(self, named, error), error));
    mark_special_tokens(&self->vocabulary, config);
    TRY(add_steps(self, error));
    self->bound = length_bound_of(self);
    return BERTH_OK;
}

berth_status kimi_read(berth_tokenizer *self, const char *folder, berth_error *error) {
    char ranks_path[PATH_MAX], config_path[PATH_MAX];
    struct stat facts;
    json_object *config = NULL;
    TRY(path_join(ranks_path, folder, "tiktoken.model", error));
    TRY(path_join(config_path, folder, "tokenizer_config.json", error));
    if (lstat(ranks_path, &facts) != 0)
        return fail(error, BERTH_NOT_FOUND, "%s has neither tokenizer.json nor tiktoken.model",
                    folder);
    TRY(document_load(config_path, &config, error));
    berth_status status = read_parts(self, ranks_path, config_path, config, error);
    json_object_put(config);
    return status;
}
