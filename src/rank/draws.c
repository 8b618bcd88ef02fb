/* Samples a rank's rows where their logits are, so that only tokens travel. */
#include <stdlib.h>

#include "rank/sampler.h"
#include "rank/worker.h"

struct draw {
    draw_order *order;
    token_history history;
    draw_answer *answer;
    verdict result;
};

draw *draws_create(const blueprint *design) {
    return calloc(design->limits.wanted_rows, sizeof(draw));
}

static draw read_draw(message *orders, message *answers, size_t vocabulary) {
    draw_order *order = message_take(orders, sizeof *order);
    berth_sampling *rules = &order->rules;
    rules->logit_bias = message_take(orders, rules->logit_bias_count * sizeof *rules->logit_bias);
    rules->stop_tokens = message_take(orders, rules->stop_token_count * sizeof(int32_t));
    draw taken = {.order = order,
                  .history = {message_take(orders, order->known_tokens * sizeof(int32_t)),
                              order->prompt_length, order->length},
                  .result = {.token = order->given, .top_count = rules->top_logprobs}};
    taken.answer = message_add(answers, sizeof *taken.answer);
    taken.result.top = message_add(answers, rules->top_logprobs * sizeof *taken.result.top);
    if (rules->sampling_mask)
        taken.result.mask = message_add(answers, mask_room(rules, vocabulary) * sizeof(int32_t));
    return taken;
}

static void make_draw(void *context, size_t index, void *workspace) {
    const worker *self = context;
    draw *work = &self->draws[index];
    const draw_order *order = work->order;
    logits_row row = {self->logits + order->row * self->design->scratch.logits.stride,
                      self->design->config.vocabulary, workspace};
    bool sound = order->given >= 0 ? score_token(row, &work->result)
                                   : sample_token(row, &order->rules, &work->history,
                                                  order->sample_index, &work->result);
    *work->answer = (draw_answer){.token = work->result.token,
                                  .logprob = work->result.logprob,
                                  .rank = order->given >= 0 ? token_rank(row, order->given) : 0,
                                  .mask_count = (uint32_t)work->result.mask_count,
                                  .sound = sound};
}

berth_status obey_sample(worker *self, berth_error *error) {
    (void)error;
    size_t count = 0, start = self->answer.length;
    while (message_has_more(&self->order))
        self->draws[count++] =
            read_draw(&self->order, &self->answer, self->design->config.vocabulary);
    pool_for(self->threads, count, make_draw, self);
    /* Masks had room for the most that they might hold. */
    self->answer.length = start;
    for (const draw *made = self->draws; made < self->draws + count; made++) {
        size_t bytes = draw_answer_bytes(&made->order->rules, made->result.mask_count);
        memmove(message_add(&self->answer, bytes), made->answer, bytes);
    }
    return BERTH_OK;
}
