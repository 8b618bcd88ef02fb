#include "engine/stopping.h"

#include <string.h>

#include "base/sizes.h"

/* Cuts the text at the earliest stop string that ends after `old_end`, if there is one. None can
 * start in what has been released, since its beginning would have been held back. */
static bool cut_at_stop_string(sample *self, size_t old_end) {
    const berth_sampling *params = &self->request->params;
    size_t earliest = SIZE_MAX, stop_length = 0;
    for (size_t i = 0; i < params->stop_string_count; i++) {
        size_t length = strlen(params->stop_strings[i]);
        size_t from = size_max(self->live.text_length, old_end - size_min(old_end, length - 1));
        const char *found =
            memmem(self->text + from, self->text_end - from, params->stop_strings[i], length);
        if (found && (size_t)(found - self->text) < earliest) {
            earliest = (size_t)(found - self->text);
            stop_length = length;
            self->live.stop_string = (int32_t)i;
        }
    }
    if (earliest == SIZE_MAX)
        return false;
    self->text_end = earliest + (params->keep_stop_text ? stop_length : 0);
    return true;
}

static bool may_begin_stop_string(const sample *self, size_t at) {
    const berth_sampling *params = &self->request->params;
    size_t tail = self->text_end - at;
    for (size_t i = 0; i < params->stop_string_count; i++)
        if (strnlen(params->stop_strings[i], tail + 1) > tail &&
            memcmp(self->text + at, params->stop_strings[i], tail) == 0)
            return true;
    return false;
}

/* Special tokens are hidden from the text, but not from what looks for them in it. */
static size_t decode(sample *self, int32_t token, char *out) {
    const berth_sampling *params = &self->request->params;
    const berth_tokenizer *tokenizer = self->decoder.tokenizer;
    bool kept = params->keep_special_text ||
                tokenizer_is_special_in(tokenizer, token, params->kept_special);
    for (size_t i = 0; i < params->stop_string_count && !kept; i++)
        kept = tokenizer_is_special_in(tokenizer, token, params->stop_strings[i]);
    self->decoder.skip_special = !kept;
    return text_decoder_push(&self->decoder, token, out);
}

berth_finish sample_accept(sample *self) {
    const berth_sampling *params = &self->request->params;
    int32_t token = self->tokens[self->live.token_count++];
    self->sequence.length++;
    thinking_advance(&self->thought, &self->request->rules.budget, token);
    for (size_t i = 0; i < params->stop_token_count; i++)
        if (token == params->stop_tokens[i])
            self->live.stop_token = token;
    bool stopped = self->live.stop_token >= 0;

    size_t old_end = self->text_end;
    if (self->request->has_text && (!stopped || params->keep_stop_text))
        self->text_end += decode(self, token, self->text + old_end);
    if (stopped ||
        (self->live.token_count > params->min_tokens && cut_at_stop_string(self, old_end)))
        return BERTH_STOPPED;
    while (self->live.text_length < self->text_end &&
           !may_begin_stop_string(self, self->live.text_length))
        self->live.text_length++;
    return self->live.token_count == params->max_tokens ? BERTH_LENGTH : BERTH_UNFINISHED;
}

void sample_finish(sample *self, berth_finish finish) {
    if (self->request->has_text && self->live.stop_string < 0)
        self->text_end += text_decoder_finish(&self->decoder, self->text + self->text_end);
    self->live.text_length = self->text_end;
    self->live.finish = finish;
}
