/* The public calls that submit a request, wait for it, and read its results. */
#include "base/clock.h"
#include "base/sized.h"
#include "engine/engine.h"
#include "engine/versions.h"

berth_status berth_submit(berth_engine *engine, const int32_t *prompt, size_t count,
                          const berth_sampling *sampling, berth_request **request,
                          berth_error *error) {
    berth_request *created = NULL;
    TRY(request_create(&engine->config, engine->tokenizer, prompt, count, sampling, &created,
                       error));
    berth_status status = token_rules_create(&created->rules, &created->params, &engine->grammars,
                                             &created->samples[0].sequence, error);
    for (size_t i = 0; i < created->params.n; i++)
        created->samples[i].thought = created->rules.budget.first;
    if (status == BERTH_OK && created->rules.grammar) {
        /* The grammar counts their text, so the answer would not fit it if they were hidden. */
        created->params.kept_special = grammar_special_tokens(created->rules.grammar);
        status = guide_threads_start(&engine->guides, error);
    }
    if (status == BERTH_OK)
        status = mailbox_post_request(&engine->mailbox, created, error);
    if (status == BERTH_OK)
        *request = created;
    else
        request_unref(created);
    return status;
}

bool berth_request_wait_for_news(berth_request *request, uint64_t seen, double seconds) {
    double deadline = clock_seconds() + seconds;
    pthread_mutex_lock(&request->lock);
    while (!request->shown.ended && request->shown.news <= seen && clock_seconds() < deadline)
        condition_wait_until(&request->changed, &request->lock, deadline);
    bool arrived = request->shown.ended || request->shown.news > seen;
    pthread_mutex_unlock(&request->lock);
    return arrived;
}

bool berth_request_wait(berth_request *request, double seconds) {
    return berth_request_wait_for_news(request, UINT64_MAX, seconds);
}

void berth_request_cancel(berth_request *request) {
    mailbox_cancel_request(request);
}

void berth_request_close(berth_request *request) {
    if (!request)
        return;
    pthread_mutex_lock(&request->lock);
    request->closed = true;
    pthread_mutex_unlock(&request->lock);
    berth_request_cancel(request);
    request_unref(request);
}

void berth_request_reply(berth_request *request, berth_reply *reply) {
    pthread_mutex_lock(&request->lock);
    sized_write(reply, &request->shown, sizeof request->shown);
    pthread_mutex_unlock(&request->lock);
}

bool berth_request_sample(berth_request *request, size_t index, berth_sample *view) {
    if (index >= request->params.n)
        return false;
    pthread_mutex_lock(&request->lock);
    sized_write(view, &request->samples[index].shown, sizeof(berth_sample));
    pthread_mutex_unlock(&request->lock);
    return true;
}

bool berth_request_version(berth_request *request, size_t index, char name[BERTH_VERSION_BYTES]) {
    return request_version(request, index, name);
}
