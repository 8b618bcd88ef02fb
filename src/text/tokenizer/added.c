#include "text/tokenizer/added.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/document.h"

/* ---- Reading ------------------------------------------------------------------------------- */

typedef struct added_builder {
    added_tokens *added;
    vocabulary *vocabulary;
    const pipeline *normalizer;
    int32_t next_id;
    buffer content;
} added_builder;

static berth_status collect(void *out, text_piece piece) {
    buffer_append(out, piece.text.data, piece.text.length);
    return BERTH_OK;
}

static berth_status normalize(added_builder *builder, int32_t id, span content, buffer *out,
                              berth_error *error) {
    pipeline_run run;
    pipeline_run_init(&run, builder->normalizer, content.length, collect, out, error);
    berth_status status = pipeline_run_feed(&run, (text_piece){.text = content});
    pipeline_run_free(&run);
    TRY(status);
    if (out->failed)
        return fail_memory(error, "its content");
    /* In proportion, so that a small file can't fill memory with tokens that each blow up. */
    size_t most = size_min(8 * (content.length + 1), LONGEST_TOKEN);
    if (out->length == 0 || out->length > most)
        return fail(error, BERTH_UNSUPPORTED,
                    "content has %zu bytes once normalized, but must have from 1 to %zu",
                    out->length, most);
    return vocabulary_set_normalized(builder->vocabulary, id, content, span_of(out), error);
}

/* The tokenizers library ignores the id in the file: a token has its id in model.vocab, or else the
 * next one. The trainer and every client number tokens that way, so Berth does too. */
static int32_t assign_id(added_builder *builder, json_reader *reader, span content) {
    int32_t id = vocabulary_find(builder->vocabulary, content);
    if (id == NO_TOKEN) {
        id = builder->next_id;
        vocabulary_add(builder->vocabulary, reader, content, id, false);
    }
    if (id >= builder->next_id)
        builder->next_id = id + 1;
    return id;
}

berth_status added_insert(added_set *set, added_token token, buffer *text, berth_error *error) {
    token.length = text->length;
    token.text = buffer_take(text);
    if (!token.text)
        return fail_memory(error, "its content");
    set->first_bytes[(uint8_t)token.text[0]] = true;
    set->tokens[set->count++] = token;
    return BERTH_OK;
}

static berth_status add_to_set(added_builder *builder, added_token token, span content,
                               bool normalized, berth_error *error) {
    buffer text = {0};
    berth_status status = BERTH_OK;
    if (normalized)
        status = normalize(builder, token.id, content, &text, error);
    else
        buffer_append(&text, content.data, content.length);
    if (status == BERTH_OK)
        status = added_insert(normalized ? &builder->added->normalized : &builder->added->raw,
                              token, &text, error);
    buffer_free(&text);
    return status;
}

static berth_status read_token(added_builder *builder, json_object *entry, size_t position,
                               berth_error *error) {
    char place[48];
    snprintf(place, sizeof place, "added_tokens[%zu]", position);
    json_reader reader = {.source = place, .error = error};
    span content = document_text(&builder->content, document_string(&reader, entry, "content"));
    reader_require(&reader, entry, "id");
    reader_integer(&reader, entry, "id", 0, 0,
                   (int64_t)builder->vocabulary->id_limit + MOST_UNUSED_IDS);
    bool special = reader_boolean(&reader, entry, "special", false);
    bool normalized = reader_boolean(&reader, entry, "normalized", !special);
    added_token token = {.position = (uint32_t)position};
    token.strip_left = reader_boolean(&reader, entry, "lstrip", false);
    token.strip_right = reader_boolean(&reader, entry, "rstrip", false);
    token.single_word = reader_boolean(&reader, entry, "single_word", false);
    if (builder->content.failed)
        reader_fail(&reader, BERTH_NO_MEMORY, "out of memory for its content");
    if (reader.status != BERTH_OK || content.length == 0)
        return reader.status;
    token.id = assign_id(builder, &reader, content);
    TRY(reader.status);
    builder->vocabulary->entries[token.id].special |= special;

    berth_status status = add_to_set(builder, token, content, normalized, error);
    if (status != BERTH_OK)
        error_prefix(error, "%s", place);
    return status;
}

static int compare_tokens(const void *left, const void *right) {
    const added_token *a = left, *b = right;
    int order = memcmp(a->text, b->text, size_min(a->length, b->length));
    if (order != 0)
        return order;
    if (a->length != b->length)
        return a->length < b->length ? -1 : 1;
    return a->position < b->position ? -1 : a->position > b->position;
}

berth_status added_create(added_tokens *self, size_t count, berth_error *error) {
    self->raw.tokens = calloc(count + 1, sizeof(added_token));
    self->normalized.tokens = calloc(count + 1, sizeof(added_token));
    return self->raw.tokens && self->normalized.tokens ? BERTH_OK
                                                       : fail_memory(error, "added_tokens");
}

void added_sort(added_tokens *self) {
    qsort(self->raw.tokens, self->raw.count, sizeof(added_token), compare_tokens);
    qsort(self->normalized.tokens, self->normalized.count, sizeof(added_token), compare_tokens);
}

berth_status added_read(added_tokens *self, json_object *list, vocabulary *tokens,
                        const pipeline *normalizer, berth_error *error) {
    size_t count = json_length(list);
    TRY(added_create(self, count, error));
    added_builder builder = {.added = self,
                             .vocabulary = tokens,
                             .normalizer = normalizer,
                             .next_id = (int32_t)tokens->model_count};
    berth_status status = BERTH_OK;
    for (size_t i = 0; i < count && status == BERTH_OK; i++)
        status = read_token(&builder, json_object_array_get_idx(list, i), i, error);
    buffer_free(&builder.content);
    added_sort(self);
    return status;
}

static void set_free(added_set *set) {
    for (size_t i = 0; i < set->count; i++)
        free(set->tokens[i].text);
    free(set->tokens);
    *set = (added_set){0};
}

void added_free(added_tokens *self) {
    set_free(&self->raw);
    set_free(&self->normalized);
}

/* ---- Finding ------------------------------------------------------------------------------- */

/* Among tokens that agree before `depth`, the first whose byte there is at least `byte`. */
static size_t lower_bound(const added_set *set, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const added_token *token = &set->tokens[middle];
        if (token->length <= depth || (uint8_t)token->text[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Walks the sorted tokens as if they were a trie: each byte narrows the range that still fits. */
static const added_token *longest_prefix(const added_set *set, span text) {
    const added_token *longest = NULL;
    size_t low = 0, high = set->count;
    for (size_t depth = 0; depth < text.length && low < high; depth++) {
        int byte = (uint8_t)text.data[depth];
        low = lower_bound(set, low, high, depth, byte);
        high = lower_bound(set, low, high, depth, byte + 1);
        if (low < high && set->tokens[low].length == depth + 1)
            longest = &set->tokens[low];
    }
    return longest;
}

static bool touches_word(span text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(unicode_previous(text, &start))) ||
           (end < text.length && unicode_is_word(unicode_next(text, &end)));
}

static size_t skip_spaces_left(span text, size_t at, size_t floor) {
    for (size_t next = at; next > floor && unicode_is_space(unicode_previous(text, &next));)
        at = next;
    return at;
}

static size_t skip_spaces_right(span text, size_t at) {
    for (size_t next = at; next < text.length && unicode_is_space(unicode_next(text, &next));)
        at = next;
    return at;
}

berth_status added_split(const added_set *set, text_piece piece, added_sink take,
                         pipeline_run *rest) {
    span text = piece.text;
    size_t done = 0;
    size_t spaces_end = 0; /* remembered, or a run of tokens that are spaces would be quadratic */
    for (size_t at = 0; at < text.length;) {
        const added_token *token = set->first_bytes[(uint8_t)text.data[at]]
                                       ? longest_prefix(set, span_cut(text, at, text.length))
                                       : NULL;
        size_t start = at;
        /* The search goes on from the token itself, even into the spaces that it strips. */
        at += token ? token->length : 1;
        if (!token || (token->single_word && touches_word(text, start, at)))
            continue;
        if (token->strip_left)
            start = skip_spaces_left(text, start, done);
        if (start > done)
            TRY(pipeline_run_feed(rest, text_piece_cut(piece, done, start)));
        if (token->strip_right)
            spaces_end = skip_spaces_right(text, size_max(at, spaces_end));
        size_t end = token->strip_right ? spaces_end : at;
        if (!token->strip_left || end > done) /* else the last token's stripping swallowed it */
            TRY(take(rest->context, token->id));
        done = end;
    }
    return pipeline_run_feed(rest, text_piece_cut(piece, done, text.length));
}
