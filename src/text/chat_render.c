/* Renders a chat request into a prompt, with add_generation_prompt and continue_final_message. */
#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/meter.h"
#include "text/chat.h"

/* Both are appended to a message to see where, or whether, the template writes it. The space shows
 * whether the template trims. The first is spelt as in transformers. */
static const char continuation_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";
static const char presence_mark[] = "BERTH_MESSAGE_IS_PRESENT_";

typedef struct rendering {
    const berth_chat *chat;
    jinja_span json;
    const jinja_template *template;
    jinja_table variables;
    jinja_items messages;  /* as the request gave them */
    jinja_value continued; /* the field of the last message to leave open, or absent */
    chat_dialect dialect;
    bool knows_tool;  /* the role */
    bool wants_calls; /* there are tools, and tool_choice is not "none" */
    jinja_span text;
} rendering;

static jinja_value read_objects(jinja_context *context, jinja_value request, const char *key) {
    jinja_value list = chat_member(context, request, "", key, JINJA_KIND(LIST), "a list");
    if (!jinja_truth(list))
        return jinja_none(); /* templates that ask `is not none` would announce no tools at all */
    for (size_t i = 0; i < list.items.count; i++)
        if (list.items.at[i].kind != JINJA_DICT)
            jinja_fail(context, "%s[%zu] is %s, but must be an object", key, i,
                       jinja_describe(list.items.at[i]));
    return list;
}

static const jinja_template *choose_template(jinja_context *context, const berth_chat *chat,
                                             jinja_value request, bool has_tools) {
    jinja_value source =
        chat_member(context, request, "", "chat_template", JINJA_KIND(STRING), "a string");
    if (jinja_given(source))
        return jinja_compile(context, "chat_template", source.text);
    const chat_template *chosen = chat_choose(chat, has_tools);
    if (chosen->compiled)
        return chosen->compiled;
    context->error = chosen->problem;
    jinja_throw(context);
}

bool chat_is_request_field(jinja_span name) {
    return jinja_is(name, "messages") || jinja_is(name, "tools") || jinja_is(name, "documents") ||
           jinja_is(name, "add_generation_prompt");
}

static void add_unset(jinja_context *context, jinja_table *variables, const jinja_table *from) {
    for (size_t i = 0; i < from->count; i++)
        if (!jinja_given(jinja_get(context, variables, from->entries[i].key)))
            jinja_add(context, variables, from->entries[i].key, from->entries[i].value);
}

/* The caller's extra variables come before the defaults, unless they are null, and both come before
 * the special tokens. */
static void add_variables(jinja_context *context, rendering *job, jinja_value request) {
    jinja_value extras =
        chat_member(context, request, "", "chat_template_kwargs", JINJA_KIND(DICT), "an object");
    const jinja_table *defaults = &job->chat->default_kwargs;
    for (size_t i = 0; jinja_given(extras) && i < extras.table->count; i++) {
        jinja_entry extra = extras.table->entries[i];
        if (chat_is_request_field(extra.key.text))
            jinja_fail(context, "chat_template_kwargs has '%.*s', which belongs in the request",
                       JINJA_QUOTE(extra.key.text));
        if (extra.value.kind != JINJA_NONE || !jinja_given(jinja_get(context, defaults, extra.key)))
            jinja_add(context, &job->variables, extra.key, extra.value);
    }
    add_unset(context, &job->variables, defaults);
    add_unset(context, &job->variables, &job->chat->special_tokens);
}

static void read_request(jinja_context *context, rendering *job) {
    jinja_value request = chat_parse_json(context, job->json, "the chat request");
    if (!jinja_given(request))
        jinja_throw(context);
    jinja_value messages = read_objects(context, request, "messages");
    if (messages.kind != JINJA_LIST)
        jinja_fail(context, "messages is missing or empty");
    job->messages = messages.items;

    jinja_value continued =
        chat_member(context, request, "", "continue_final_message",
                    JINJA_KIND(BOOLEAN) | JINJA_KIND(STRING), "true, false or the name of a field");
    jinja_value prompt = chat_member(context, request, "", "add_generation_prompt",
                                     JINJA_KIND(BOOLEAN), "true or false");
    if (jinja_truth(continued) && jinja_truth(prompt))
        jinja_fail(context, "continue_final_message and add_generation_prompt are both set, but "
                            "a reply can't both continue a message and start one");
    if (jinja_truth(continued))
        job->continued = continued.kind == JINJA_STRING ? continued : jinja_word("content");

    jinja_value tools = read_objects(context, request, "tools");
    jinja_add(context, &job->variables, jinja_word("messages"), messages);
    jinja_add(context, &job->variables, jinja_word("tools"), tools);
    jinja_add(context, &job->variables, jinja_word("documents"),
              read_objects(context, request, "documents"));
    jinja_add(context, &job->variables, jinja_word("add_generation_prompt"),
              jinja_given(prompt) ? prompt : jinja_boolean(!jinja_truth(continued)));
    jinja_value choice = jinja_get(context, request.table, jinja_word("tool_choice"));
    job->wants_calls =
        jinja_truth(tools) && !(choice.kind == JINJA_STRING && jinja_is(choice.text, "none"));
    add_variables(context, job, request);
    job->template = choose_template(context, job->chat, request, jinja_truth(tools));
    job->dialect.knows_developer = jinja_has_literal(job->template, "developer");
    job->knows_tool = jinja_has_literal(job->template, "tool");
    const chat_template *own = chat_choose(job->chat, jinja_truth(tools));
    job->dialect.calls =
        (own->compiled == job->template ? own->markup : markup_of_template(job->template)).calls;
}

static jinja_span render(jinja_context *context, rendering *job, jinja_items messages) {
    jinja_set(context, &job->variables, jinja_word("messages"),
              jinja_sequence(JINJA_LIST, messages));
    return jinja_render(context, job->template, &job->variables);
}

static jinja_span render_continued(jinja_context *context, rendering *job, jinja_items messages) {
    jinja_value last = messages.at[messages.count - 1];
    jinja_value begun = jinja_get(context, last.table, job->continued);
    if (begun.kind != JINJA_STRING)
        jinja_fail(context,
                   "the final message's '%.*s' is %s, but must be a string to be continued",
                   JINJA_QUOTE(job->continued.text), jinja_describe(begun));
    chat_mark(context, last, job->continued.text, continuation_mark);
    jinja_span text = render(context, job, messages), mark = jinja_span_of(continuation_mark);
    size_t end = jinja_find_last(context, text, jinja_strip(context, mark, JINJA_RIGHT, NULL));
    if (end == JINJA_NOWHERE ||
        jinja_find(context, text, jinja_strip(context, begun.text, JINJA_BOTH, NULL)) ==
            JINJA_NOWHERE)
        jinja_fail(context,
                   "the template changes or leaves out the final message's '%.*s', so it "
                   "can't be continued",
                   JINJA_QUOTE(job->continued.text));
    bool trims = !jinja_starts_with(jinja_after(text, end), mark);
    text = jinja_cut(text, 0, end);
    return trims ? jinja_strip(context, text, JINJA_RIGHT, NULL) : text;
}

static void render_prompt(jinja_context *context, void *argument) {
    rendering *job = argument;
    jinja_items messages = chat_normalize(context, job->messages, job->dialect);
    job->text = (jinja_given(job->continued) ? render_continued : render)(context, job, messages);
}

static bool has_tool_calls(jinja_context *context, jinja_items messages) {
    for (size_t i = 0; i < messages.count; i++)
        if (jinja_truth(jinja_get(context, messages.at[i].table, jinja_word("tool_calls"))))
            return true;
    return false;
}

/* Most templates want a tool call's arguments as a dict, but some add them to a string and fail
 * on one. Nothing declares which, so the second kind is found by its failure. */
static void render_in_either_dialect(jinja_context *context, rendering *job) {
    bool has_choice = has_tool_calls(context, job->messages);
    berth_status status = jinja_protect(context, render_prompt, job);
    if (status == BERTH_OK)
        return;
    berth_error first = context->error;
    job->dialect.arguments_as_text = true;
    if (status == BERTH_INVALID && has_choice &&
        jinja_protect(context, render_prompt, job) == BERTH_OK)
        return;
    context->error = first;
    jinja_throw(context);
}

/* Templates skip a role that they don't know in silence, and some a later system message. */
static bool may_be_dropped(const rendering *job, jinja_span role, size_t index) {
    if (jinja_is(role, "user") || jinja_is(role, "assistant"))
        return false;
    if (jinja_is(role, "tool"))
        return !job->knows_tool;
    if (index > 0 || !(jinja_is(role, "system") || jinja_is(role, "developer")))
        return true;
    return jinja_is(role, "system") && !jinja_has_literal(job->template, "system");
}

static jinja_span role_of(jinja_context *context, jinja_value message) {
    return jinja_get(context, message.table, jinja_word("role")).text;
}

/* Renders again with a numbered mark in each message that may be dropped, and looks for them. */
static void require_every_message(jinja_context *context, rendering *job) {
    bool *missing = jinja_allocate(context, job->messages.count, sizeof *missing), any = false;
    for (size_t i = 0; i < job->messages.count; i++)
        any |= missing[i] = may_be_dropped(job, role_of(context, job->messages.at[i]), i);
    if (!any)
        return;
    jinja_items messages = chat_normalize(context, job->messages, job->dialect);
    for (size_t i = 0; i < messages.count; i++) {
        char mark[sizeof presence_mark + 24];
        snprintf(mark, sizeof mark, "%s%zu_", presence_mark, i);
        if (missing[i])
            chat_mark(context, messages.at[i], jinja_span_of("content"),
                      jinja_copy(context, jinja_span_of(mark)).data);
    }
    jinja_span rest = render(context, job, messages), mark = jinja_span_of(presence_mark);
    for (size_t match; (match = jinja_find(context, rest, mark)) != JINJA_NOWHERE;) {
        rest = jinja_after(rest, match + mark.length);
        size_t index = 0, at = 0;
        while (at < rest.length && at < 9 && rest.data[at] >= '0' && rest.data[at] <= '9')
            index = 10 * index + (size_t)(rest.data[at++] - '0');
        if (at > 0 && index < messages.count)
            missing[index] = false;
    }
    for (size_t i = 0; i < messages.count; i++) {
        jinja_span role = role_of(context, job->messages.at[i]);
        if (missing[i] && i > 0 && (jinja_is(role, "system") || jinja_is(role, "developer")))
            jinja_fail(context,
                       "the template would drop a system or developer message from "
                       "messages[%zu] on; put all instructions in the first message",
                       i);
        if (missing[i])
            jinja_fail(context, "the template would drop messages[%zu], whose role is '%.*s'", i,
                       JINJA_QUOTE(role));
    }
}

/* DeepSeek-V3's template writes calls, but never tells the model of its tools. Others do so only in
 * some chats. So the chat is rendered again without them: a failure then shows that they count. */
static void require_tools(jinja_context *context, rendering *job) {
    rendering bare = *job;
    jinja_set(context, &bare.variables, jinja_word("tools"), jinja_none());
    berth_status status = jinja_protect(context, render_prompt, &bare);
    if (status != BERTH_OK || bare.text.length != job->text.length ||
        !jinja_starts_with(bare.text, job->text))
        return;
    error_set(&context->error, BERTH_UNSUPPORTED,
              "the request has tools, but the chat template leaves them out of the prompt; give a "
              "template that writes them with --chat-template, or set tool_choice to \"none\"");
    jinja_throw(context);
}

static void answer(jinja_context *context, void *argument) {
    read_request(context, argument);
    render_in_either_dialect(context, argument);
    require_every_message(context, argument);
    if (((rendering *)argument)->wants_calls)
        require_tools(context, argument);
}

berth_status berth_chat_render_within(const berth_chat *chat, const char *json, size_t json_length,
                                      const berth_meter *meter, char **text, size_t *length,
                                      berth_error *error) {
    if (!chat || !json || !text || !length)
        return fail(error, BERTH_INVALID, "berth_chat_render got a NULL argument");
    jinja_context context = {.limits = JINJA_DEFAULT_LIMITS,
                             .meter = meter ? *meter : (berth_meter){0}};
    rendering job = {.chat = chat, .json = {json, json_length}};
    buffer result = {0};
    berth_status status = jinja_protect(&context, answer, &job);
    if (status == BERTH_OK)
        status = meter_charge(context.meter, job.text.length, &context.error);
    if (status == BERTH_OK)
        buffer_append(&result, job.text.data, job.text.length);
    else if (error)
        *error = context.error;
    jinja_context_free(&context);
    TRY(status);
    *length = result.length;
    *text = buffer_take(&result);
    return *text ? BERTH_OK : fail_memory(error, "the rendered chat");
}

berth_status berth_chat_render(const berth_chat *chat, const char *json, size_t json_length,
                               char **text, size_t *length, berth_error *error) {
    return berth_chat_render_within(chat, json, json_length, NULL, text, length, error);
}
