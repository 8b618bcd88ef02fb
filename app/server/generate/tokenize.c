/* vLLM's /tokenize and /detokenize. They read a prompt exactly as the generating routes do. */
#include "app/server/generate/members.h"
#include "app/server/generate/routes.h"
#include "base/error.h"

static void write_token_strings(buffer *out, const service *served, const job_prompt *prompt) {
    buffer_append_text(out, ",\"token_strs\":[");
    for (size_t i = 0; i < prompt->count && out->length <= reply_limit(served); i++) {
        emit_comma(out);
        emit_token(out, served, prompt->tokens[i], false);
    }
    buffer_append_text(out, "]");
}

/* Closes the object in `out`, and takes it. */
static berth_status reply(exchange *call, buffer *out, berth_error *error) {
    const service *served = exchange_service(call);
    buffer_append_text(out, "}");
    if (out->length > reply_limit(served)) {
        buffer_free(out);
        return refuse_long_reply(served, "send less at a time", error);
    }
    exchange_reply(call, 200, JSON_TYPE, out);
    return BERTH_OK;
}

berth_status handle_tokenize(exchange *call, berth_error *error) {
    const service *served = exchange_service(call);
    json_object *body = exchange_body(call), *text = json_member(body, "prompt");
    json_reader reader = {.source = "the request", .error = error};
    bool chat = !text && json_member(body, "messages");
    bool add_special = reader_boolean(&reader, body, "add_special_tokens", !chat);
    bool with_strings = reader_boolean(&reader, body, "return_token_strs", false);
    TRY(reader.status);
    job_prompt prompt = {0};
    berth_status status =
        chat ? prompt_render(&prompt, call, add_special, error)
             : prompt_read(&prompt, served, text, "prompt", AS_TEXT, add_special, error);
    if (status == BERTH_OK) {
        buffer out = {0};
        buffer_append_text(&out, "{");
        member_count(&out, "count", prompt.count);
        member_count(&out, "max_model_len", served->info.max_model_len);
        member_ids(&out, "tokens", prompt.tokens, prompt.count);
        if (with_strings)
            write_token_strings(&out, served, &prompt);
        status = reply(call, &out, error);
    }
    prompt_free(&prompt);
    return status;
}

berth_status handle_detokenize(exchange *call, berth_error *error) {
    const service *served = exchange_service(call);
    job_prompt prompt = {0};
    berth_status status = prompt_read(&prompt, served, json_member(exchange_body(call), "tokens"),
                                      "tokens", AS_TOKENS, false, error);
    if (status == BERTH_OK)
        status = prompt_decode(&prompt, served, error);
    if (status == BERTH_OK) {
        buffer out = {0};
        buffer_append_text(&out, "{\"prompt\":");
        emit_string(&out, prompt.text, prompt.length);
        status = reply(call, &out, error);
    }
    prompt_free(&prompt);
    return status;
}
