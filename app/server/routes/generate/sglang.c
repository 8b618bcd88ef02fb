/* SGLang's /generate. Each choice is a reply of its own, and each event repeats all so far. */
#include "app/server/routes/dialects.h"
#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/meta_info.h"
#include "app/server/routes/generate/parse.h"
#include "app/server/routes/generate/reply.h"
#include "app/server/routes/tables.h"
#include "base/error.h"
#include "base/sizes.h"

static berth_status write_generation(buffer *out, const choice_delta *delta, berth_error *error) {
    (void)error;
    emit_key(out, "text");
    emit_string(out, delta->sample.text, delta->sample.text_length);
    member_ids(out, "output_ids", delta->sample.tokens, delta->sample.token_count);
    member_meta_info(out, delta);
    if (delta->task->output.prompt_ids_in_choice)
        member_ids(out, "prompt_token_ids", delta->task->prompt.tokens, delta->task->prompt.count);
    if (delta->job->streamed && (delta->job->batch || delta->job->choice_count > 1))
        member_count(out, "index", delta->index);
    return BERTH_OK;
}

static const reply_format generation_format = {.id_prefix = "", .write = write_generation};

/* In a batch, each of these may be a list with a value for every prompt. */
static const char *const listed_fields[] = {"text",
                                            "input_ids",
                                            "sampling_params",
                                            "rid",
                                            "cache_salt",
                                            "extra_key",
                                            "return_logprob",
                                            "logprob_start_len",
                                            "top_logprobs_num",
                                            "return_sampling_mask",
                                            "return_routed_experts",
                                            "routed_experts_start_len"};

/* Moves the lists out of the body, which keeps what the prompts share. */
static berth_status take_lists(json_object *body, json_object **lists, size_t count,
                               berth_error *error) {
    for (size_t i = 0; i < COUNT_OF(listed_fields); i++) {
        json_object *list = json_member(body, listed_fields[i]);
        if (!json_object_is_type(list, json_type_array))
            continue;
        if (json_length(list) != count)
            return fail(error, BERTH_INVALID, "%s has %zu entries, but there are %zu prompts",
                        listed_fields[i], json_length(list), count);
        lists[i] = json_object_get(list);
        json_object_object_del(body, listed_fields[i]);
    }
    return BERTH_OK;
}

/* An object of what the lists have for one prompt. NULL if memory ran out. */
static json_object *select_prompt(json_object *const *lists, size_t index) {
    json_object *own = json_object_new_object();
    for (size_t i = 0; own && i < COUNT_OF(listed_fields); i++) {
        json_object *value = lists[i] ? json_object_array_get_idx(lists[i], index) : NULL;
        if (value && json_object_object_add(own, listed_fields[i], json_object_get(value)) != 0) {
            json_object_put(value);
            json_object_put(own);
            return NULL;
        }
    }
    return own;
}

static berth_status submit_prompt(job *work, http_request *request, const generate_params *shared,
                                  json_object *const *lists, size_t index, bool as_text,
                                  berth_error *error) {
    json_object *own = select_prompt(lists, index);
    if (!own)
        return fail_memory(error, "the request");
    const char *key = as_text ? "text" : "input_ids";
    json_object *prompt = json_member(work->batch ? own : http_body_json(request), key);
    task *next = &work->tasks[index];
    generate_params params;
    berth_status status = params_read_own(&params, shared, request, own, error);
    if (status == BERTH_OK)
        status = prompt_read(&next->prompt, request, prompt, key, as_text ? AS_TEXT : AS_TOKENS,
                             params_encoding(&params), error);
    if (job_name_task(work, next, status, error) == BERTH_OK)
        status = job_submit(work, request, next, &params, error);
    params_free(&params);
    json_object_put(own);
    return status;
}

static berth_status handle_generate(http_request *request, berth_error *error) {
    json_object *body = http_body_json(request), *text = json_member(body, "text");
    json_object *tokens = json_member(body, "input_ids"), *lists[COUNT_OF(listed_fields)] = {0};
    if (text && tokens)
        return fail(error, BERTH_INVALID, "the request has both text and input_ids, but takes one");
    job *work = NULL;
    /* params_read_shared checks the type of `stream`. */
    TRY(reply_begin(request, &generation_format, prompt_batch_size(text ? text : tokens),
                    json_object_get_boolean(json_member(body, "stream")), &work, error));
    generate_params shared = {0};
    berth_status status = work->batch ? take_lists(body, lists, work->task_count, error) : BERTH_OK;
    if (status == BERTH_OK)
        status = params_read_shared(&shared, request, SGLANG, body, error);
    for (size_t i = 0; i < work->task_count && status == BERTH_OK; i++)
        status = submit_prompt(work, request, &shared, lists, i, text != NULL, error);
    params_free(&shared);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        json_object_put(lists[i]);
    return status;
}

const route sglang_generate_routes[] = {
    {POST | PUT, "/generate", handle_generate, "Generate as SGLang does",
     .format_error = sglang_error},
    {0},
};
