#include "text/tokenizer/declared.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "text/tokenizer/document.h"

static const char *const flags[] = {"special", "normalized", "lstrip", "rstrip", "single_word"};
static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};

typedef struct token_list {
    json_object *added;
    json_object *by_content;
    bool failed;
} token_list;

/* Takes `value`. */
static void put(token_list *self, json_object *object, const char *key, json_object *value) {
    if (value && json_object_object_add(object, key, value) == 0)
        return;
    json_object_put(value);
    self->failed = true;
}

/* A token is its text, or an object with that and its flags. */
static json_object *content_of(json_object *token) {
    json_object *content =
        json_object_is_type(token, json_type_object) ? json_member(token, "content") : token;
    return json_object_is_type(content, json_type_string) ? content : NULL;
}

/* One that is named in a role is special, and leaves a token that is already there alone. */
static void declare(token_list *self, json_object *token, bool in_role) {
    json_object *content = content_of(token);
    const char *text = json_object_get_string(content);
    json_object *entry = text ? json_member(self->by_content, text) : NULL;
    if (!text || self->failed || (entry && in_role))
        return;
    if (!entry) {
        entry = json_object_new_object();
        if (!entry || json_object_array_add(self->added, entry) != 0) {
            json_object_put(entry);
            self->failed = true;
            return;
        }
        put(self, self->by_content, text, json_object_get(entry));
        put(self, entry, "content", json_object_get(content));
        put(self, entry, "id", json_object_new_int(0)); /* added.c numbers them */
    }
    bool special = in_role || json_object_get_boolean(json_member(entry, "special"));
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (json_member(token, flags[i]))
            put(self, entry, flags[i], json_object_get(json_member(token, flags[i])));
    if (special)
        put(self, entry, "special", json_object_new_boolean(true));
}

typedef struct numbered_token {
    long long id;
    json_object *token;
} numbered_token;

static int compare_ids(const void *left, const void *right) {
    const numbered_token *a = left, *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

static void declare_numbered(token_list *self, json_object *by_id) {
    numbered_token *tokens = calloc((size_t)json_object_object_length(by_id) + 1, sizeof *tokens);
    if (!tokens) {
        self->failed = true;
        return;
    }
    size_t count = 0;
    json_object_iter member;
    json_object_object_foreachC(by_id, member) {
        tokens[count++] = (numbered_token){strtoll(member.key, NULL, 10), member.val};
    }
    qsort(tokens, count, sizeof *tokens, compare_ids);
    for (size_t i = 0; i < count; i++)
        declare(self, tokens[i].token, false);
    free(tokens);
}

/* Models add roles of their own, such as `image_token`. */
static void declare_own_roles(token_list *self, json_object *object, const char *ending) {
    if (!json_object_is_type(object, json_type_object))
        return;
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        size_t length = strlen(member.key);
        if (length >= strlen(ending) && strcmp(member.key + length - strlen(ending), ending) == 0)
            declare(self, member.val, true);
    }
}

/* `older` is special_tokens_map.json, whose members replace the config's, or NULL. */
static void declare_roles(token_list *self, json_object *config, json_object *older) {
    static const char *const lists[] = {"extra_special_tokens", "additional_special_tokens"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        declare(self, json_member(json_member(older, roles[i]) ? older : config, roles[i]), true);
    declare_own_roles(self, config, "_token");
    declare_own_roles(self, json_member(config, lists[0]), "");
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        json_object *list = json_member(json_member(older, lists[i]) ? older : config, lists[i]);
        for (size_t j = 0; j < json_length(list); j++)
            declare(self, json_object_array_get_idx(list, j), true);
    }
}

/* Leaves `root` alone if there is no such file. */
static berth_status load(const char *folder, const char *name, json_object **root,
                         berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    berth_status status = document_load(path, root, error);
    return status == BERTH_NOT_FOUND ? BERTH_OK : status;
}

berth_status declared_tokens_append(json_object *added, const char *folder, berth_error *error) {
    json_object *config = NULL, *older = NULL;
    TRY(load(folder, "tokenizer_config.json", &config, error));
    json_object *by_id = json_member(config, "added_tokens_decoder");
    berth_status status = by_id ? BERTH_OK : load(folder, "special_tokens_map.json", &older, error);
    token_list list = {added, json_object_new_object(), false};
    list.failed = !list.by_content;
    for (size_t i = 0; i < json_length(added) && !list.failed; i++) {
        json_object *entry = json_object_array_get_idx(added, i);
        if (json_member(entry, "content") && content_of(entry))
            put(&list, list.by_content, json_object_get_string(content_of(entry)),
                json_object_get(entry));
    }
    if (json_object_is_type(by_id, json_type_object))
        declare_numbered(&list, by_id);
    declare_roles(&list, config, older);
    json_object_put(list.by_content);
    json_object_put(config);
    json_object_put(older);
    return status == BERTH_OK && list.failed ? fail_memory(error, "the added tokens") : status;
}
