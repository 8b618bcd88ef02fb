/* OpenAI's /v1/completions, and vLLM's /inference/v1/generate, which is the same without text. */
#include "app/server/routes/generate/finish_reason.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/logprobs.h"
#include "app/server/routes/generate/parse.h"
#include "app/server/routes/generate/reply.h"
#include "app/server/routes/generate/rollout.h"
#include "app/server/routes/tables.h"
#include "base/error.h"

static void write_text(buffer *out, const choice_delta *delta) {
    const char *text = delta->sample.text + delta->written->text;
    size_t length = delta->sample.text_length - delta->written->text;
    emit_key(out, "text");
    if (!delta->first || !delta->task->output.echo) {
        emit_string(out, text, length);
        return;
    }
    buffer both = {0};
    buffer_append(&both, delta->task->prompt.text, delta->task->prompt.length);
    buffer_append(&both, text, length);
    emit_string(out, both.data, both.length);
    out->failed |= both.failed;
    buffer_free(&both);
}

static berth_status write_completion(buffer *out, const choice_delta *delta, berth_error *error) {
    (void)error;
    member_count(out, "index", delta->index);
    write_text(out, delta);
    member_completion_logprobs(out, delta);
    member_finish(out, delta, "stop");
    member_rollout(out, delta);
    if (delta->first)
        member_prompt(out, delta);
    return BERTH_OK;
}

static berth_status write_tokens(buffer *out, const choice_delta *delta, berth_error *error) {
    (void)error;
    member_count(out, "index", delta->index);
    member_token_logprobs(out, delta);
    member_finish(out, delta, "stop");
    member_rollout(out, delta);
    return BERTH_OK;
}

static const reply_format completion_format = {.id_prefix = "cmpl-",
                                               .id_key = "id",
                                               .object = "text_completion",
                                               .chunk_object = "text_completion",
                                               .write = write_completion};

static const reply_format token_format = {.id_prefix = "generate-tokens-",
                                          .id_key = "request_id",
                                          .prompt_beside_choices = true,
                                          .write = write_tokens};

static berth_status submit_prompts(http_request *request, const generate_params *params,
                                   berth_error *error) {
    bool with_text = params->endpoint == COMPLETIONS;
    const char *key = with_text ? "prompt" : "token_ids";
    json_object *prompts = json_member(http_body_json(request), key);
    job *work = NULL;
    TRY(reply_begin(request, with_text ? &completion_format : &token_format,
                    with_text ? prompt_batch_size(prompts) : 0, params->output.streamed, &work,
                    error));
    for (size_t i = 0; i < work->task_count; i++) {
        TRY(http_check_client(request, error));
        json_object *one = work->batch ? json_object_array_get_idx(prompts, i) : prompts;
        berth_status status =
            prompt_read(&work->tasks[i].prompt, request, one, key,
                        AS_TOKENS | (with_text ? AS_TEXT : 0), params_encoding(params), error);
        if (status != BERTH_OK) {
            http_describe_error(request, 0, key);
            return job_name_task(work, &work->tasks[i], status, error);
        }
    }
    for (size_t i = 0; i < work->task_count; i++)
        TRY(job_submit(work, request, &work->tasks[i], params, error));
    return BERTH_OK;
}

static berth_status handle(http_request *request, endpoint where, berth_error *error) {
    generate_params params;
    berth_status status = params_read(&params, request, where, http_body_json(request), error);
    if (status == BERTH_OK)
        status = submit_prompts(request, &params, error);
    params_free(&params);
    return status;
}

static berth_status handle_completions(http_request *request, berth_error *error) {
    return handle(request, COMPLETIONS, error);
}

static berth_status handle_inference(http_request *request, berth_error *error) {
    return handle(request, INFERENCE, error);
}

const route completion_routes[] = {
    {POST, "/v1/completions", handle_completions, .summary = "Continue text or token ids"},
    {POST, "/inference/v1/generate", handle_inference, .summary = "Tokens in, tokens out"},
    {0},
};
