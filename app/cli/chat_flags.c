#include "app/cli/chat_flags.h"

/* clang-format off */
const flag chat_flags[] = {
    {.name = "--chat-template", .value = "FILE|TEXT", .parse = parse_text,
     .offset = offsetof(berth_chat_options, chat_template),
     .help = "A Jinja template, in place of the model's"},
    {.name = "--default-chat-template-kwargs", .value = "JSON", .parse = parse_text,
     .offset = offsetof(berth_chat_options, default_kwargs),
     .help = "Its variables, such as {\"enable_thinking\": false}"},
    {0},
};
/* clang-format on */
