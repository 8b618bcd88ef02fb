/* Finds a model's chat templates and special tokens, and takes what the user gives in their place.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sized.h"
#include "text/chat.h"

#define LARGEST_CONFIG (64 * MIB) /* it may list hundreds of thousands of added tokens */

static const char *const purpose_names[CHAT_PURPOSES] = {"default", "tool_use"};

/* A later file replaces an earlier one of the same purpose. */
static const struct template_file {
    const char *name;
    chat_purpose purpose;
} template_files[] = {
    {"chat_template.jinja", CHAT_DEFAULT},
    {"additional_chat_templates/default.jinja", CHAT_DEFAULT},
    {"additional_chat_templates/tool_use.jinja", CHAT_TOOL_USE},
};

/* In order of precedence. */
static const struct config_file {
    const char *name;
    bool has_tokens, has_templates;
} config_files[] = {
    {"tokenizer_config.json", .has_tokens = true, .has_templates = true},
    {"special_tokens_map.json", .has_tokens = true},
    {"chat_template.json", .has_templates = true},
};

static const char *const standard_tokens[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                              "pad_token", "cls_token", "mask_token"};

typedef struct compilation {
    const char *name;
    jinja_span source, kept;
    const jinja_template *compiled;
} compilation;

static void compile(jinja_context *context, void *argument) {
    compilation *job = argument;
    job->kept = jinja_copy(context, job->source);
    job->compiled = jinja_compile(context, job->name, job->source);
}

/* A model whose template is broken can still complete text, or chat with another template. */
static void add_template(berth_chat *chat, chat_purpose purpose, const char *name,
                         jinja_span source) {
    compilation job = {.name = name, .source = source};
    jinja_protect(&chat->context, compile, &job);
    chat->templates[purpose] = (chat_template){
        job.compiled, job.kept, markup_of_template(job.compiled), chat->context.error};
}

static bool has_template(const berth_chat *chat) {
    for (chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++)
        if (chat->templates[purpose].problem.status != BERTH_NOT_FOUND)
            return true;
    return false;
}

static berth_status read_template_file(berth_chat *chat, const char *folder,
                                       const struct template_file *file, berth_error *error) {
    char path[PATH_MAX];
    buffer source = {0};
    TRY(path_join(path, folder, file->name, error));
    berth_status status = file_read_text(path, JINJA_MAX_SOURCE, &source, error);
    if (status == BERTH_OK)
        add_template(chat, file->purpose, file->name, (jinja_span){source.data, source.length});
    buffer_free(&source);
    return status == BERTH_NOT_FOUND ? BERTH_OK : status;
}

typedef struct config_reading {
    berth_chat *chat;
    const struct config_file *file;
    json_object *config;
} config_reading;

static jinja_value config_string(jinja_context *context, const config_reading *job,
                                 json_object *value, const char *what) {
    jinja_value text = chat_from_json(context, value, job->file->name);
    if (text.kind != JINJA_STRING)
        jinja_fail(context, "%s: %s is %s, but must be a string", job->file->name, what,
                   value ? jinja_describe(text) : "missing");
    return text;
}

static void read_templates(jinja_context *context, const config_reading *job) {
    json_object *templates = json_member(job->config, "chat_template");
    char label[96];
    if (templates && !json_object_is_type(templates, json_type_array)) {
        snprintf(label, sizeof label, "chat_template of %s", job->file->name);
        add_template(job->chat, CHAT_DEFAULT, label,
                     config_string(context, job, templates, "chat_template").text);
    }
    for (size_t i = 0; i < json_length(templates); i++) {
        json_object *entry = json_object_array_get_idx(templates, i);
        jinja_span name =
            config_string(context, job, json_member(entry, "name"), "a template's name").text;
        jinja_span source =
            config_string(context, job, json_member(entry, "template"), "a named template").text;
        snprintf(label, sizeof label, "chat_template[%zu] of %s", i, job->file->name);
        for (chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++)
            if (jinja_is(name, purpose_names[purpose]))
                add_template(job->chat, purpose, label, source);
    }
}

static bool is_standard_token(const char *key) {
    for (size_t i = 0; i < COUNT_OF(standard_tokens); i++)
        if (strcmp(key, standard_tokens[i]) == 0)
            return true;
    return false;
}

/* Models add names of their own, such as `image_token`; but `add_bos_token` is a switch. */
static void read_tokens(jinja_context *context, const config_reading *job, json_object *object) {
    jinja_table *tokens = &job->chat->special_tokens;
    if (!json_object_is_type(object, json_type_object))
        return;
    struct json_object_iter member;
    json_object_object_foreachC(object, member) {
        jinja_value name = jinja_word(member.key);
        json_object *content = json_member(member.val, "content");
        json_object *token = content ? content : member.val;
        bool is_token = json_object_is_type(token, json_type_string)
                            ? jinja_ends_with(name.text, jinja_span_of("_token"))
                            : token && is_standard_token(member.key);
        if (is_token && !jinja_given(jinja_get(context, tokens, name)))
            jinja_add(context, tokens, jinja_string(jinja_copy(context, name.text)),
                      config_string(context, job, token, member.key));
    }
}

static void read_config(jinja_context *context, void *argument) {
    const config_reading *job = argument;
    if (job->file->has_tokens) {
        read_tokens(context, job, job->config);
        read_tokens(context, job, json_member(job->config, "extra_special_tokens"));
    }
    if (job->file->has_templates && !has_template(job->chat))
        read_templates(context, job);
}

static berth_status protect(berth_chat *chat, void (*run)(jinja_context *, void *), void *argument,
                            berth_error *error) {
    berth_status status = jinja_protect(&chat->context, run, argument);
    if (status != BERTH_OK && error)
        *error = chat->context.error;
    return status;
}

/* Leaves the file's tree in `config`, or NULL if there is no such file. */
static berth_status read_config_file(berth_chat *chat, const char *folder,
                                     const struct config_file *file, json_object **config,
                                     berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, file->name, error));
    berth_status status = json_load_file(path, LARGEST_CONFIG, config, error);
    if (status != BERTH_OK)
        return status == BERTH_NOT_FOUND ? BERTH_OK : status;
    return protect(chat, read_config, &(config_reading){chat, file, *config}, error);
}

static berth_status read_config_files(berth_chat *chat, const char *folder, berth_error *error) {
    json_object *configs[COUNT_OF(config_files)] = {0};
    berth_status status = BERTH_OK;
    for (size_t i = 0; i < COUNT_OF(config_files) && status == BERTH_OK; i++)
        status = read_config_file(chat, folder, &config_files[i], &configs[i], error);
    if (status == BERTH_OK)
        status = chat_describe(chat, configs[0], error);
    for (size_t i = 0; i < COUNT_OF(configs); i++)
        json_object_put(configs[i]);
    return status;
}

/* As in vLLM, what names no file is the template itself, if it has a brace or a line break. */
static berth_status read_given_template(berth_chat *chat, const char *given, berth_error *error) {
    struct stat facts;
    buffer file = {0};
    if (strpbrk(given, "{}\n") && stat(given, &facts) != 0) {
        add_template(chat, CHAT_DEFAULT, "the given chat template", jinja_span_of(given));
    } else {
        berth_status status = file_read_text(given, JINJA_MAX_SOURCE, &file, error);
        if (status != BERTH_OK) {
            error_prefix(error, "the given chat template is neither Jinja text nor a file to read");
            return status;
        }
        add_template(chat, CHAT_DEFAULT, given, (jinja_span){file.data, file.length});
        buffer_free(&file);
    }
    const chat_template *added = &chat->templates[CHAT_DEFAULT];
    if (!added->compiled && error)
        *error = added->problem;
    return added->compiled ? BERTH_OK : added->problem.status;
}

typedef struct defaults_reading {
    berth_chat *chat;
    jinja_span json;
} defaults_reading;

static void read_defaults(jinja_context *context, void *argument) {
    const defaults_reading *job = argument;
    jinja_value defaults = chat_parse_json(context, job->json, "default_chat_template_kwargs");
    if (!jinja_given(defaults))
        jinja_throw(context);
    for (size_t i = 0; i < defaults.table->count; i++)
        if (chat_is_request_field(defaults.table->entries[i].key.text))
            jinja_fail(context,
                       "default_chat_template_kwargs has '%.*s', which belongs in the request",
                       JINJA_QUOTE(defaults.table->entries[i].key.text));
    job->chat->default_kwargs = *defaults.table;
}

static berth_status read_folder(berth_chat *chat, const char *folder,
                                const berth_chat_options *options, berth_error *error) {
    struct stat facts;
    if (stat(folder, &facts) != 0 || !S_ISDIR(facts.st_mode))
        return fail(error, BERTH_NOT_FOUND, "%s is not a folder", folder);
    for (chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++)
        error_set(&chat->templates[purpose].problem, BERTH_NOT_FOUND,
                  "the model has no %s chat template; give one, as a file or as Jinja text, with "
                  "--chat-template (chat_template in Python)",
                  purpose_names[purpose]);
    if (options->default_kwargs)
        TRY(protect(chat, read_defaults,
                    &(defaults_reading){chat, jinja_span_of(options->default_kwargs)}, error));
    if (options->chat_template)
        TRY(read_given_template(chat, options->chat_template, error));
    for (size_t i = 0; i < COUNT_OF(template_files) && !options->chat_template; i++)
        TRY(read_template_file(chat, folder, &template_files[i], error));
    return read_config_files(chat, folder, error);
}

berth_status berth_chat_open_with(const char *folder, const berth_chat_options *options,
                                  berth_chat **chat, berth_error *error) {
    if (!folder || !chat)
        return fail(error, BERTH_INVALID, "berth_chat_open got a NULL argument");
    berth_chat_options given;
    TRY(sized_read(&given, sizeof given, options, "berth_chat_options", error));
    berth_chat *opened = calloc(1, sizeof *opened);
    if (!opened)
        return fail_memory(error, "the chat templates");
    opened->context.limits = JINJA_DEFAULT_LIMITS;
    berth_status status = read_folder(opened, folder, &given, error);
    if (status == BERTH_OK)
        *chat = opened;
    else
        berth_chat_close(opened);
    return status;
}

berth_status berth_chat_open(const char *folder, berth_chat **chat, berth_error *error) {
    berth_chat_options none = {.size = sizeof none};
    return berth_chat_open_with(folder, &none, chat, error);
}

void berth_chat_close(berth_chat *chat) {
    if (!chat)
        return;
    jinja_context_free(&chat->context);
    buffer_free(&chat->description);
    free(chat);
}
