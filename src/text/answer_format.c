/* Chooses what to look for in the answers to one request. */
#include "base/error.h"
#include "base/sizes.h"
#include "text/answer.h"
#include "text/chat.h"

bool prompt_ends_in(span prompt, const char *tag) {
    while (prompt.length > 0 && is_blank(prompt.data[prompt.length - 1]))
        prompt.length--;
    return prompt.length >= strlen(tag) &&
           span_is(span_cut(prompt, prompt.length - strlen(tag), prompt.length), tag);
}

const reasoning_markup *reasoning_opened_by(span prompt) {
    const reasoning_markup *row = NULL;
    for (size_t i = 0; (row = markup_reasoning_at(i)); i++)
        if (!row->content_open && prompt_ends_in(prompt, row->open))
            break;
    return row;
}

stage first_stage_of(const reasoning_markup *row, json_object *request, span prompt) {
    if (!row)
        return STAGE_CONTENT;
    if (prompt_ends_in(prompt, row->open))
        return STAGE_REASONING;
    if (row->messages && prompt_ends_in(prompt, row->messages->start))
        return STAGE_HEADER;
    if (prompt_ends_in(prompt, row->close) ||
        (row->content_open && prompt_ends_in(prompt, row->content_open)))
        return STAGE_CONTENT;
    json_object *continued = json_member(request, "continue_final_message");
    if (!json_object_get_boolean(continued))
        return row->messages ? STAGE_HEADER : STAGE_OPENING;
    bool names_field = json_object_is_type(continued, json_type_string);
    return names_field && !json_is_word(continued, "content") ? STAGE_REASONING : STAGE_CONTENT;
}

static void add_stop(text_stops *stops, const char *mark, stop_kind kind) {
    if (mark && stops->count < COUNT_OF(stops->at))
        stops->at[stops->count++] =
            (struct text_stop){kind == STOP_CALL ? mark_head(mark) : span_of_text(mark), kind};
}

/* Models leave out the mark around a list, so a call's own mark begins one too. */
static void add_call_stops(text_stops *stops, const call_markup *row) {
    add_stop(stops, row->list_open, STOP_CALL);
    add_stop(stops, row->other_list_open, STOP_CALL);
    add_stop(stops, row->open, STOP_CALL);
}

static void choose_stops(answer_format *format) {
    const reasoning_markup *reasoning = format->markup.reasoning;
    const message_markup *messages = answer_messages(format);
    if (format->markup.calls && !(messages && messages->call_sign))
        add_call_stops(&format->in_content, format->markup.calls);
    for (size_t i = 0; messages && i < COUNT_OF(messages->ends); i++) {
        add_stop(&format->in_reasoning, messages->ends[i], STOP_MESSAGE_END);
        add_stop(&format->in_content, messages->ends[i], STOP_MESSAGE_END);
    }
    if (!reasoning || messages)
        return;
    format->in_reasoning = format->in_content;
    add_stop(&format->in_reasoning, reasoning->close, STOP_REASONING_END);
    add_stop(&format->in_content, reasoning->content_open, STOP_WRAPPER);
    add_stop(&format->in_content, reasoning->content_close, STOP_WRAPPER);
}

static void add_marks(buffer *out, const char *const *marks, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (marks[i])
            buffer_format(out, "%s\n", marks[i]);
}

static void list_marks(answer_format *format) {
    const reasoning_markup *reasoning = format->markup.reasoning;
    const message_markup *messages = answer_messages(format);
    const call_markup *row = format->markup.calls;
    buffer *out = &format->marks;
    if (messages) {
        add_marks(out, messages->header_ends, COUNT_OF(messages->header_ends));
        add_marks(out, messages->ends, COUNT_OF(messages->ends));
    }
    if (reasoning && (messages || format->first_stage != STAGE_CONTENT)) {
        const char *marks[] = {reasoning->open, reasoning->close, reasoning->content_open,
                               reasoning->content_close};
        add_marks(out, marks, COUNT_OF(marks));
    }
    if (row) {
        const char *quote = row->syntax == CALL_GEMMA ? GEMMA_QUOTE : NULL;
        const char *marks[] = {row->list_open, row->other_list_open, row->list_close,
                               row->open,      row->name_close,      row->close,
                               row->key_open,  row->key_close,       row->value_close,
                               quote};
        add_marks(out, marks, COUNT_OF(marks));
    }
}

static berth_status read_request(const berth_chat *chat, json_object *request, span prompt,
                                 answer_format *format, berth_error *error) {
    json_reader reader = {.source = "the chat request", .error = error};
    json_object *tools = reader_array(&reader, request, "tools");
    const char *source = reader_string(&reader, request, "chat_template", NULL);
    TRY(reader.status);
    bool has_tools = json_length(tools) > 0;
    markup found = source ? markup_of_source(source) : chat_choose(chat, has_tools)->markup;
    if (!has_tools || json_is_word(json_member(request, "tool_choice"), "none"))
        found.calls = NULL;
    else if (!found.calls)
        return fail(error, BERTH_UNSUPPORTED,
                    "the request has tools, but the chat template writes no tool calls in a markup "
                    "that Berth can parse; give a template that does with --chat-template, or set "
                    "tool_choice to \"none\" to get the model's text as it is");
    found.reasoning = found.reasoning ? found.reasoning : reasoning_opened_by(prompt);
    *format = (answer_format){.markup = found,
                              .first_stage = first_stage_of(found.reasoning, request, prompt),
                              .after_tag =
                                  found.reasoning && prompt_ends_in(prompt, found.reasoning->open),
                              .tools = found.calls ? json_object_get(tools) : NULL};
    choose_stops(format);
    list_marks(format);
    if (!format->marks.failed)
        return BERTH_OK;
    answer_format_free(format);
    return fail_memory(error, "a parser");
}

berth_status answer_format_choose(const berth_chat *chat, span json, span prompt,
                                  answer_format *format, berth_error *error) {
    json_object *request = NULL;
    TRY(json_load_text(json.data, json.length, "the chat request", &request, error));
    berth_status status = read_request(chat, request, prompt, format, error);
    json_object_put(request);
    return status;
}

void answer_format_free(answer_format *format) {
    json_object_put(format->tools);
    buffer_free(&format->marks);
}
