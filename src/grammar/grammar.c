#include "grammar/grammar.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/meter.h"
#include "base/token_bits.h"
#include "grammar/tag.h"
#include "text/answer.h"
#include "text/tokenizer.h"

#define COMPILE_SECONDS 3.0
#define COMPILE_BYTES (256 * MIB)
#define CACHE_BYTES (64 * MIB)

enum { CACHE_ENTRIES = 64, PROMPT_TAIL_TOKENS = 48 };

struct grammar {
    atomic_int references;
    const reasoning_markup *reasoning; /* that the prompt has opened, or NULL */
    compiled_grammar *compiled;
    buffer banned; /* special tokens */
    buffer kept;   /* the names of the others, but for end tokens */

    /* Under the cache's lock. */
    bool is_ready;
    berth_error outcome;
    size_t bytes;
    grammar *older;

    char source[];
};

void grammar_cache_init(grammar_cache *self) {
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->compiled, NULL);
}

void grammar_release(grammar *self) {
    if (!self || atomic_fetch_sub(&self->references, 1) > 1)
        return;
    compiled_grammar_destroy(self->compiled);
    buffer_free(&self->banned);
    buffer_free(&self->kept);
    free(self);
}

static void evict(grammar **link) {
    grammar *gone = *link;
    *link = gone->older;
    grammar_release(gone);
}

void grammar_cache_destroy(grammar_cache *self) {
    while (self->newest)
        evict(&self->newest);
    matcher_vocabulary_destroy(self->tokens);
    pthread_cond_destroy(&self->compiled);
    pthread_mutex_destroy(&self->lock);
}

static void append_token(const grammar_cache *self, int32_t token, buffer *text) {
    size_t room = tokenizer_most_bytes(self->tokenizer);
    if (!buffer_reserve(text, room))
        return;
    text->length += berth_token_bytes(self->tokenizer, token, text->data + text->length, room);
    text->data[text->length] = 0;
}

static bool is_end_token(const grammar_cache *self, int32_t token) {
    for (size_t i = 0; i < self->end_token_count; i++)
        if (self->end_tokens[i] == token)
            return true;
    return false;
}

static berth_status read_vocabulary(grammar_cache *self, berth_error *error) {
    buffer bytes = {0};
    size_t *ends = malloc(self->vocabulary * sizeof *ends);
    for (int32_t token = 0; ends && (size_t)token < self->vocabulary; token++) {
        if (!is_end_token(self, token))
            append_token(self, token, &bytes);
        ends[token] = bytes.length;
    }
    berth_status status = !ends || bytes.failed
                              ? fail_memory(error, "the vocabulary of grammars")
                              : matcher_vocabulary_create(span_of(&bytes).data, ends,
                                                          self->vocabulary, &self->tokens, error);
    free(ends);
    buffer_free(&bytes);
    return status;
}

/* Markup is often made of special tokens. Any other would pass for text inside a string, and then
 * be left out of the answer. */
static berth_status ban_special_tokens(const grammar_cache *self, const char *tag, grammar *made,
                                       berth_error *error) {
    buffer name = {0}, quoted = {0};
    for (int32_t token = 0; (size_t)token < self->vocabulary; token++) {
        if (!tokenizer_is_special(self->tokenizer, token))
            continue;
        buffer_truncate(&name, 0);
        append_token(self, token, &name);
        /* The tag is JSON, and Gemma's token for a quote has a quote in it. */
        buffer_truncate(&quoted, 0);
        append_escaped(&quoted, span_of(&name));
        if (!strstr(tag, span_of(&quoted).data))
            buffer_append(&made->banned, &token, sizeof token);
        else if (!is_end_token(self, token))
            buffer_format(&made->kept, "%s\n", span_of(&name).data);
    }
    bool failed = name.failed || quoted.failed || made->banned.failed || made->kept.failed;
    buffer_free(&name);
    buffer_free(&quoted);
    return failed ? fail_memory(error, "a grammar") : BERTH_OK;
}

static berth_status write_format(const grammar *made, buffer *format, berth_error *error) {
    bool is_tag = false;
    TRY(tag_write_constraint(format, made->source, &is_tag, error));
    if (is_tag || !made->reasoning || format->failed)
        return BERTH_OK;
    buffer whole = {0};
    tag_open_list(&whole, "sequence");
    tag_write_reasoning(&whole, made->reasoning, true, NULL);
    tag_write_text(&whole, made->reasoning->messages ? made->reasoning->content_open : NULL);
    buffer_format(&whole, ",%s", format->data);
    tag_close_list(&whole);
    buffer_free(format);
    *format = whole;
    return BERTH_OK;
}

static berth_status compile(const grammar_cache *self, grammar *made, berth_meter meter,
                            berth_error *error) {
    size_t length = strnlen(made->source, MOST_CONSTRAINT_BYTES);
    TRY(meter_charge(meter, 4 * length + json_tree_bytes(made->source, length), error));
    buffer format = {0};
    schema_work work = {.meter = meter};
    work_limit limit = {.seconds = COMPILE_SECONDS, .bytes = COMPILE_BYTES, .meter = meter};
    char *tag = NULL;
    berth_status status = write_format(made, &format, error);
    if (status == BERTH_OK)
        status = tag_finish(&format, &work, &tag, error);
    buffer_free(&format);
    TRY(status);
    status = compiled_grammar_create(self->tokens, tag, work.bounds_strings, work.has_other_keys,
                                     &limit, &made->compiled, error);
    if (status == BERTH_OK)
        status = ban_special_tokens(self, tag, made, error);
    else
        error_prefix(error, "the constraint");
    free(tag);
    return status;
}

static const reasoning_markup *opened_reasoning(const grammar_cache *self, const int32_t *prompt,
                                                size_t count, bool *failed) {
    buffer tail = {0};
    for (size_t at = count - size_min(count, PROMPT_TAIL_TOKENS); at < count; at++)
        append_token(self, prompt[at], &tail);
    const reasoning_markup *row;
    for (size_t i = 0;
         (row = markup_reasoning_at(i)) && !prompt_ends_in(span_of(&tail), row->open);)
        i++;
    *failed = tail.failed;
    buffer_free(&tail);
    return row;
}

/* Makes it the newest, and gives a reference. `*is_new` if the caller must compile it. */
static grammar *find_or_add(grammar_cache *self, const char *source,
                            const reasoning_markup *reasoning, bool *is_new) {
    grammar **link = &self->newest;
    while (*link && ((*link)->reasoning != reasoning || strcmp((*link)->source, source) != 0))
        link = &(*link)->older;
    grammar *found = *link;
    *is_new = !found;
    if (found) {
        *link = found->older;
    } else {
        size_t bytes = strlen(source) + 1;
        if (!(found = calloc(1, sizeof *found + bytes)))
            return NULL;
        memcpy(found->source, source, bytes);
        found->bytes = bytes;
        found->reasoning = reasoning;
        atomic_init(&found->references, 1);
    }
    found->older = self->newest;
    self->newest = found;
    atomic_fetch_add(&found->references, 1);
    return found;
}

/* Grammars grow as their masks are worked out, so all are measured again. */
static void trim(grammar_cache *self) {
    size_t entries = 0, bytes = 0;
    for (grammar **link = &self->newest, *each; (each = *link);) {
        bool has_failed = each->outcome.status != BERTH_OK;
        if (each->is_ready && !has_failed)
            bytes += each->bytes + compiled_grammar_bytes(each->compiled);
        if (each->is_ready && (has_failed || ++entries > CACHE_ENTRIES || bytes > CACHE_BYTES))
            evict(link);
        else
            link = &each->older;
    }
}

berth_status grammar_acquire(grammar_cache *self, const char *structured_outputs,
                             const int32_t *prompt, size_t count, berth_meter meter,
                             grammar **found, berth_error *error) {
    if (self->end_token_count == 0)
        return fail(error, BERTH_UNSUPPORTED, "structured output needs a model with an end token");
    bool failed = false, is_new = false;
    const reasoning_markup *reasoning = opened_reasoning(self, prompt, count, &failed);
    pthread_mutex_lock(&self->lock);
    berth_error outcome = {0};
    grammar *entry = NULL;
    if (self->tokens || read_vocabulary(self, &outcome) == BERTH_OK)
        entry = failed ? NULL : find_or_add(self, structured_outputs, reasoning, &is_new);
    if (!entry) {
        pthread_mutex_unlock(&self->lock);
        return fail_memory(error, "a grammar");
    }
    if (is_new) {
        pthread_mutex_unlock(&self->lock);
        outcome.status = compile(self, entry, meter, &outcome);
        pthread_mutex_lock(&self->lock);
        entry->outcome = outcome;
        entry->is_ready = true;
        trim(self);
        pthread_cond_broadcast(&self->compiled);
    }
    while (!entry->is_ready)
        pthread_cond_wait(&self->compiled, &self->lock);
    outcome = entry->outcome;
    pthread_mutex_unlock(&self->lock);
    if (outcome.status != BERTH_OK) {
        grammar_release(entry);
        return fail(error, outcome.status, "%s", outcome.message);
    }
    *found = entry;
    return BERTH_OK;
}

const char *grammar_special_tokens(const grammar *self) {
    return span_of(&self->kept).data;
}

berth_status grammar_advance(const grammar *self, matcher **place, int32_t token, uint32_t *bits,
                             bool *complete, work_limit *limit, berth_error *error) {
    TRY(matcher_advance(place, self->compiled, token, bits, complete, limit, error));
    const int32_t *banned = (const int32_t *)self->banned.data;
    for (size_t i = 0; i < self->banned.length / sizeof *banned; i++)
        token_bits_remove(bits, banned[i]);
    return BERTH_OK;
}
