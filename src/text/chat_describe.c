/* The tokenizer's settings as vLLM's /tokenizer_info gives them. */
#include "base/error.h"
#include "text/chat.h"

/* Replaces each member that is a token's object, at any depth, by the token's text. */
static bool flatten_tokens(json_object *object) {
    if (!json_object_is_type(object, json_type_object))
        return true;
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        json_object *content = json_member(member.val, "content");
        /* Adding under a key that is there only replaces its value, so the walk stays valid. */
        if (content ? json_object_object_add(object, member.key, json_object_get(content)) != 0
                    : !flatten_tokens(member.val))
            return false;
    }
    return true;
}

static bool set_template(json_object *config, jinja_span source) {
    json_object_object_del(config, "chat_template");
    if (source.length == 0)
        return true;
    json_object *text = json_object_new_string_len(source.data, (int)source.length);
    if (text && json_object_object_add(config, "chat_template", text) == 0)
        return true;
    json_object_put(text);
    return false;
}

berth_status chat_describe(berth_chat *chat, json_object *config, berth_error *error) {
    config = config ? json_object_get(config) : json_object_new_object();
    const char *text = NULL;
    if (config && flatten_tokens(config) &&
        set_template(config, chat->templates[CHAT_DEFAULT].source)) {
        /* These are paths on the machine that saved the model. */
        json_object_object_del(config, "vocab_file");
        json_object_object_del(config, "merges_file");
        text = json_object_to_json_string_ext(config, JSON_C_TO_STRING_PLAIN);
    }
    if (text)
        buffer_append_text(&chat->description, text);
    json_object_put(config);
    return text && !chat->description.failed ? BERTH_OK
                                             : fail_memory(error, "the tokenizer's settings");
}

const char *berth_chat_describe(const berth_chat *chat) {
    return chat->description.data;
}
