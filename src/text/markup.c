#include "text/markup.h"

#include <string.h>

#include "base/sizes.h"

/* DeepSeek-V3.2 and later. `gap` goes before each tag's name. */
#define DSML(gap, list)                                                                            \
    .signs = {"｜DSML｜", gap list ">"}, .syntax = CALL_TAGGED,                                    \
    .list_open = "<｜DSML｜" gap list ">\n", .separator = "\n",                                    \
    .list_close = "\n</｜DSML｜" gap list ">", .open = "<｜DSML｜" gap "invoke name=\"",           \
    .name_close = "\">\n", .close = "</｜DSML｜" gap "invoke>",                                    \
    .key_open = "<｜DSML｜" gap "parameter name=\"", .key_close = "\" string=\"",                  \
    .value_close = "</｜DSML｜" gap "parameter>\n", .says_type = true

/* The first row that fits a template is its markup, so Hermes's <tool_call>, which others share,
 * comes after them. */
/* clang-format off */
static const call_markup call_markups[] = {
    {"openai", {"<|channel|>", "functions."}, .syntax = CALL_ADDRESSED,
     .separator = "<|start|>assistant",
     .open = "<|channel|>commentary to=", .name_prefix = "functions.",
     .name_close = " <|constrain|>json<|message|>", .close = "<|call|>"},

    {"qwen3_coder", {"<tool_call>", "<function="}, .syntax = CALL_TAGGED,
     .list_open = "<tool_call>\n", .separator = "\n", .list_close = "\n</tool_call>",
     .one_in_list = true,
     .open = "<function=", .name_close = ">\n", .close = "</function>",
     .key_open = "<parameter=", .key_close = ">\n", .value_close = "\n</parameter>\n"},

    {"glm47", {"<tool_call>", "</arg_key><arg_value>"}, .syntax = CALL_TAGGED,
     .open = "<tool_call>", .close = "</tool_call>",
     .key_open = "<arg_key>", .key_close = "</arg_key><arg_value>", .value_close = "</arg_value>"},

    {"glm45", {"<tool_call>", "<arg_key>"}, .syntax = CALL_TAGGED, .separator = "\n",
     .open = "<tool_call>", .name_close = "\n", .close = "</tool_call>",
     .key_open = "<arg_key>", .key_close = "</arg_key>\n<arg_value>",
     .value_close = "</arg_value>\n"},

    {"minimax_m2", {"<minimax:tool_call>"}, .syntax = CALL_TAGGED,
     .list_open = "<minimax:tool_call>\n", .separator = "\n",
     .list_close = "\n</minimax:tool_call>",
     .open = "<invoke name=\"", .name_close = "\">\n", .close = "</invoke>",
     .key_open = "<parameter name=\"", .key_close = "\">", .value_close = "</parameter>\n"},

    {"muse", {"<atem:invoke"}, .syntax = CALL_TAGGED,
     .list_open = "<atem:function_calls>\n", .separator = "\n",
     .list_close = "\n</atem:function_calls>",
     .open = "<atem:invoke name=\"", .name_close = "\">\n", .close = "</atem:invoke>",
     .key_open = "<atem:parameter name=\"", .key_close = "\">",
     .value_close = "</atem:parameter>\n"},

    {"deepseek_v32", DSML("", "function_calls")},
    {"deepseek_v4", DSML("", "tool_calls")},
    {"deepseek_v41", DSML(" ", "calls")},

    {"deepseek_v3", {"<｜tool▁sep｜>", "```json"}, .syntax = CALL_JSON,
     .list_open = "<｜tool▁calls▁begin｜>", .separator = "\n", .list_close = "<｜tool▁calls▁end｜>",
     .open = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", .name_close = "\n```json\n",
     .close = "\n```<｜tool▁call▁end｜>"},

    {"deepseek_v31", {"<｜tool▁sep｜>"}, .syntax = CALL_JSON,
     .list_open = "<｜tool▁calls▁begin｜>", .list_close = "<｜tool▁calls▁end｜>",
     .open = "<｜tool▁call▁begin｜>", .name_close = "<｜tool▁sep｜>", .close = "<｜tool▁call▁end｜>"},

    {"kimi_k2", {"<|tool_call_argument_begin|>"}, .syntax = CALL_JSON,
     .list_open = "<|tool_calls_section_begin|>", .list_close = "<|tool_calls_section_end|>",
     .open = "<|tool_call_begin|>", .name_prefix = "functions.",
     .name_close = ":#<|tool_call_argument_begin|>", .close = "<|tool_call_end|>"},

    {"gemma4", {"<|tool_call>"}, .syntax = CALL_GEMMA,
     .open = "<|tool_call>call:", .name_close = "{", .close = "}<tool_call|>"},

    {"granite", {"<|tool_call|>", "<|start_of_role|>"}, .syntax = CALL_OBJECT,
     .list_open = "<|tool_call|>[", .other_list_open = "<tool_call>[", .separator = ", ",
     .list_close = "]", .arguments_key = "arguments"},

    {"mistral", {"[TOOL_CALLS]", "[ARGS]"}, .syntax = CALL_JSON,
     .open = "[TOOL_CALLS]", .name_close = "[ARGS]", .id_length = 9},

    {"mistral", {"[TOOL_CALLS]"}, .syntax = CALL_OBJECT,
     .list_open = "[TOOL_CALLS][", .separator = ", ", .list_close = "]",
     .arguments_key = "arguments", .spare_key = "id", .id_length = 9},

    {"lfm2", {"<|tool_call_start|>"}, .or_sign = "List of tools: ", .syntax = CALL_PYTHON,
     .list_open = "<|tool_call_start|>[", .separator = ", ", .list_close = "]<|tool_call_end|>",
     .name_close = "(", .close = ")"},

    {"olmo3", {"<function_calls>", "<functions>"}, .syntax = CALL_PYTHON,
     .list_open = "<function_calls>", .separator = "\n", .list_close = "</function_calls>",
     .name_close = "(", .close = ")"},

    {"inkling", {"<|content_invoke_tool_json|>"}, .syntax = CALL_OBJECT,
     .separator = "<|message_model|>",
     .open = "<|content_invoke_tool_json|>", .close = "<|end_message|>", .arguments_key = "args"},

    {"hermes", {"<tool_call>"}, .syntax = CALL_OBJECT, .separator = "\n",
     .open = "<tool_call>\n", .close = "\n</tool_call>", .arguments_key = "arguments"},

    {"llama3_json", {"<|start_header_id|>", "\"parameters\": "}, .syntax = CALL_OBJECT,
     .other_list_open = "<|python_tag|>", .separator = "; ",
     .arguments_key = "parameters", .spare_key = "type", .unmarked = true},
};

static const message_markup harmony = {
    "<|start|>assistant", {"<|message|>"}, {"<|end|>", "<|return|>", "<|call|>"},
    .reasoning_sign = "<|channel|>analysis", .call_sign = "to="};

static const message_markup muse = {
    "<|start|>assistant", {"<|message|>"}, {"<|eom|>", "<|eot|>"},
    .reasoning_sign = "to=self<|message|>", .name_open = " to=", .name_close = "<|message|>"};

static const message_markup inkling = {
    "<|message_model|>",
    {"<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"},
    {"<|end_message|>"},
    .reasoning_sign = "<|content_thinking|>", .call_sign = "<|content_invoke_tool_json|>",
    .name_open = ""};

static const reasoning_markup reasoning_markups[] = {
    {"openai_gptoss", {"<|channel|>", "<|message|>"},
     .open = "<|channel|>analysis<|message|>", .close = "<|end|><|start|>assistant",
     .content_open = "<|channel|>final<|message|>", .messages = &harmony},
    {"muse", {" to=self<|message|>"},
     .open = " to=self<|message|>", .close = "<|eom|><|start|>assistant",
     .content_open = " to=user<|message|>", .messages = &muse},
    {"inkling", {"<|content_thinking|>"},
     .open = "<|content_thinking|>", .close = "<|end_message|><|message_model|>",
     .content_open = "<|content_text|>", .messages = &inkling},
    {"granite", {"<think></think>", "<response></response>"}, .open = "<think>", .close = "</think>",
     .content_open = "<response>", .content_close = "</response>"},
    {"qwen3", {"</think>"}, .open = "<think>", .close = "</think>"},
    {"granite", {"Here is my thought process:"},
     .open = "Here is my thought process:", .close = "Here is my response:"},
    {"gemma4", {"<channel|>"}, .open = "<|channel>thought", .close = "<channel|>"},
    {"mistral", {"[THINK]"}, .open = "[THINK]", .close = "[/THINK]"},
};
/* clang-format on */

const reasoning_markup *markup_reasoning_at(size_t index) {
    return index < COUNT_OF(reasoning_markups) ? &reasoning_markups[index] : NULL;
}

const call_markup *markup_calls_at(size_t index) {
    return index < COUNT_OF(call_markups) ? &call_markups[index] : NULL;
}

typedef struct template_text {
    const jinja_template *compiled;
    const char *source; /* if there is no `compiled` */
} template_text;

static bool mentions(template_text template, const char *text) {
    return template.compiled ? jinja_mentions(template.compiled, text)
                             : template.source && strstr(template.source, text);
}

static bool has_signs(template_text template, const char *const signs[2]) {
    return mentions(template, signs[0]) && (!signs[1] || mentions(template, signs[1]));
}

static markup choose(template_text template) {
    markup found = {0};
    for (size_t i = 0; i < COUNT_OF(reasoning_markups) && !found.reasoning; i++)
        if (has_signs(template, reasoning_markups[i].signs))
            found.reasoning = &reasoning_markups[i];
    for (size_t i = 0; i < COUNT_OF(call_markups) && !found.calls; i++) {
        const call_markup *row = &call_markups[i];
        if (has_signs(template, row->signs) || (row->or_sign && mentions(template, row->or_sign)))
            found.calls = row;
    }
    return found;
}

markup markup_of_template(const jinja_template *template) {
    return choose((template_text){.compiled = template});
}

markup markup_of_source(const char *source) {
    return choose((template_text){.source = source});
}
