#include "app/hub/names.h"

#include <limits.h>
#include <string.h>

#define WORD_CHARACTERS "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"

static bool is_id_part(const char *part, size_t length) {
    return length > 0 && length <= HUB_ID_PART_LIMIT &&
           strspn(part, WORD_CHARACTERS "-.") == length && strchr(WORD_CHARACTERS, part[0]) &&
           strchr(WORD_CHARACTERS, part[length - 1]);
}

bool hub_is_repository_id(const char *text) {
    /* The cache writes the slash as "--", so an id that held one could pass for another id. */
    if (strstr(text, "--") || strstr(text, ".."))
        return false;
    const char *slash = strchr(text, '/');
    const char *name = slash ? slash + 1 : text;
    return (!slash || is_id_part(text, (size_t)(slash - text))) && is_id_part(name, strlen(name));
}

static bool is_hexadecimal(const char *text, size_t length) {
    return strspn(text, "0123456789abcdef") == length && text[length] == '\0';
}

bool hub_is_commit(const char *text) {
    return is_hexadecimal(text, HUB_COMMIT_LENGTH);
}

bool hub_is_sha256(const char *text) {
    return is_hexadecimal(text, 64);
}

bool hub_is_etag(const char *text) {
    size_t length = strspn(text, WORD_CHARACTERS "-");
    return length > 0 && length <= HUB_ETAG_LIMIT && text[length] == '\0';
}

bool hub_is_inner_path(const char *text) {
    for (const char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7f' || *at == '\\')
            return false;
    for (const char *part = text;; part++) {
        size_t length = strcspn(part, "/");
        /* The first test covers "", "." and "..". */
        if (strspn(part, ".") == length || length > NAME_MAX)
            return false;
        part += length;
        if (*part == '\0')
            return true;
    }
}
