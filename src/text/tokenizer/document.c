#include "text/tokenizer/document.h"

#include <stdio.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

#define FILE_LIMIT (128 * MIB)

/* The overlong spelling of U+0000. Valid UTF-8 never has it, so it can't be mistaken for text. */
static const char nul_stand_in[2] = {'\xc0', '\x80'};

static void hide_nuls(buffer *text) {
    static const span escape = {"\\u0000", 6};
    size_t kept = 0;
    for (size_t at = 0; at < text->length;) {
        if (text->data[at] != '\\') {
            text->data[kept++] = text->data[at++];
        } else if (span_starts_with(span_cut(span_of(text), at, text->length), escape)) {
            memcpy(text->data + kept, nul_stand_in, sizeof nul_stand_in);
            kept += sizeof nul_stand_in;
            at += escape.length;
        } else {
            /* Both bytes: the second may be a backslash that starts no escape. */
            for (size_t end = size_min(at + 2, text->length); at < end;)
                text->data[kept++] = text->data[at++];
        }
    }
    buffer_truncate(text, kept);
}

berth_status document_load(const char *path, json_object **root, berth_error *error) {
    buffer text = {0};
    TRY(file_read_text(path, FILE_LIMIT, &text, error));
    berth_status status;
    size_t valid = unicode_valid_length(span_of(&text));
    if (valid < text.length) {
        status = fail(error, BERTH_INVALID, "%s is not UTF-8: it has byte 0x%02X at offset %zu",
                      path, (uint8_t)text.data[valid], valid);
    } else {
        hide_nuls(&text);
        status = json_load_within(text.data, text.length, FILE_LIMIT, path, root, error);
    }
    buffer_free(&text);
    return status;
}

void document_append(buffer *out, const char *string, size_t length) {
    const char *end = string + length;
    for (const char *nul; (nul = memchr(string, nul_stand_in[0], (size_t)(end - string)));) {
        buffer_append(out, string, (size_t)(nul - string));
        buffer_append(out, "", 1);
        string = nul + sizeof nul_stand_in;
    }
    buffer_append(out, string, (size_t)(end - string));
}

span document_text(buffer *out, const char *string) {
    buffer_truncate(out, 0);
    document_append(out, string, strlen(string));
    return span_of(out);
}

const char *document_string(json_reader *reader, json_object *object, const char *key) {
    reader_require(reader, object, key);
    return reader_string(reader, object, key, "");
}

size_t document_choice(json_reader *reader, json_object *object, const char *key,
                       const char *fallback, const char *const *names, size_t count) {
    const char *found = fallback ? reader_string(reader, object, key, fallback)
                                 : document_string(reader, object, key);
    for (size_t i = 0; i < count; i++)
        if (strcmp(found, names[i]) == 0)
            return i;
    buffer known = {0};
    for (size_t i = 0; i < count; i++)
        buffer_format(&known, "%s%s", i ? ", " : "", names[i]);
    reader_fail(reader, BERTH_UNSUPPORTED, "%s is \"%.60s\", but Berth runs only %s", key, found,
                span_of(&known).data);
    buffer_free(&known);
    return 0;
}

static berth_status read_component(json_object *component, const char *place,
                                   const component_family *family, void *target,
                                   berth_error *error) {
    json_reader reader = {.source = place, .error = error};
    if (!json_object_is_type(component, json_type_object))
        return fail(error, BERTH_INVALID, "%s must be an object with a type", place);
    const char *name = document_string(&reader, component, "type");

    if (strcmp(name, "Sequence") == 0) {
        reader_require(&reader, component, family->list_key);
        json_object *list = reader_array(&reader, component, family->list_key);
        for (size_t i = 0; i < json_length(list); i++) {
            char inner[160];
            snprintf(inner, sizeof inner, "%.100s.%s[%zu]", place, family->list_key, i);
            TRY(read_component(json_object_array_get_idx(list, i), inner, family, target, error));
        }
        return reader.status;
    }

    for (size_t i = 0; i < family->type_count; i++) {
        if (strcmp(name, family->types[i].name) != 0)
            continue;
        if (family->types[i].read)
            family->types[i].read(&reader, component, target);
        return reader.status;
    }
    buffer known = {0};
    for (size_t i = 0; i < family->type_count; i++)
        buffer_format(&known, "%s, ", family->types[i].name);
    reader_fail(&reader, BERTH_UNSUPPORTED, "type is \"%.60s\", but Berth runs only %sSequence",
                name, span_of(&known).data);
    buffer_free(&known);
    return reader.status;
}

berth_status document_read_components(json_object *root, const component_family *family,
                                      void *target, berth_error *error) {
    json_object *component = json_member(root, family->key);
    return component ? read_component(component, family->key, family, target, error) : BERTH_OK;
}
