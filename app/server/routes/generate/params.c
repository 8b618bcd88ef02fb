#include "app/server/routes/generate/params.h"

#include "base/sizes.h"

void params_free(generate_params *self) {
    buffer_free(&self->strings);
    buffer_free(&self->tokens);
    buffer_free(&self->biases);
    buffer_free(&self->allowed);
    buffer_free(&self->listed);
    buffer_free(&self->bad_words);
    buffer_free(&self->constraint);
    buffer_free(&self->joined_salt);
}

prompt_encoding params_encoding(const generate_params *self) {
    size_t context = self->served->info.max_model_len, output = self->sampling.max_tokens;
    size_t kept = self->prompt_limit ? self->prompt_limit : SIZE_MAX;
    if (self->prompt_limit == NOT_ASKED)
        kept = context - (output < context ? output : 1);
    return (prompt_encoding){.add_special = self->add_special,
                             .keeps_text = self->output.echo,
                             .must_fit = true,
                             .kept_tokens = kept};
}

/* The route's default max_tokens applies only if the context has room for it. Otherwise the request
 * gets the rest of the context, rather than fail for a value that its client never sent. */
berth_sampling params_sampling(const generate_params *self, size_t count) {
    berth_sampling rules = self->sampling;
    size_t usual = self->endpoint == COMPLETIONS ? 16 : self->endpoint == SGLANG ? 128 : SIZE_MAX;
    usual = size_max(usual, rules.min_tokens);
    if (rules.max_tokens == BERTH_REST_OF_CONTEXT && !self->fills_context &&
        size_add(count, usual) <= self->served->info.max_model_len)
        rules.max_tokens = usual;
    if (self->cuts_length && size_add(count, rules.max_tokens) > self->served->info.max_model_len)
        rules.max_tokens = BERTH_REST_OF_CONTEXT;
    size_t most = self->endpoint & (COMPLETIONS | CHAT) ? self->served->info.max_new_tokens : 0;
    if (most && most < rules.max_tokens &&
        size_add(count, most) <= self->served->info.max_model_len)
        rules.max_tokens = most;
    return rules;
}
