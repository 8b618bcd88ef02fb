#include "text/tokenizer/decoder.h"

#include "base/sizes.h"
#include "text/tokenizer/document.h"
#include "text/tokenizer/pipeline.h"

/* The order in which the streaming decoder works. A chain may leave stages out. */
typedef enum decoder_stage {
    STAGE_START,
    STAGE_MARKS,
    STAGE_BYTES,
    STAGE_FUSED,
    STAGE_STRIPPED
} decoder_stage;

typedef struct decoder_builder {
    decoder_rules *rules;
    decoder_stage stage;
} decoder_builder;

static void advance(json_reader *reader, decoder_builder *builder, const char *name,
                    decoder_stage earliest, decoder_stage latest, decoder_stage next) {
    if (builder->stage < earliest || builder->stage > latest)
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "Berth does not run %s at this place; the order must be Replace or Metaspace, "
                    "ByteFallback, Fuse, Strip, or else ByteLevel, Strip",
                    name);
    builder->stage = next;
}

/* Not ASCII, so that replacing it can't make or break a <0xNN> token. */
static void set_space_mark(json_reader *reader, decoder_rules *rules, const char *key,
                           const char *mark) {
    span text = {mark, strlen(mark)};
    size_t at = 0;
    if (text.length > 1 && unicode_is_one_character(text))
        rules->space_mark = unicode_next(text, &at);
    else
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "%s is \"%.60s\", but Berth decodes only one non-ASCII character to a space",
                    key, mark);
}

static void require_space(json_reader *reader, json_object *component, const char *name) {
    const char *content = document_string(reader, component, "content");
    if (strcmp(content, " ") != 0)
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "content is \"%.60s\", but Berth runs %s only with a space", content, name);
}

static void read_replace(json_reader *reader, json_object *component, void *target) {
    decoder_builder *builder = target;
    advance(reader, builder, "Replace", STAGE_START, STAGE_START, STAGE_MARKS);
    json_object *pattern = reader_object(reader, component, "pattern");
    if (json_member(pattern, "Regex"))
        reader_fail(reader, BERTH_UNSUPPORTED, "Berth does not decode with a Replace by Regex");
    set_space_mark(reader, builder->rules, "pattern", document_string(reader, pattern, "String"));
    require_space(reader, component, "Replace");
}

static void read_metaspace(json_reader *reader, json_object *component, void *target) {
    decoder_builder *builder = target;
    advance(reader, builder, "Metaspace", STAGE_START, STAGE_START, STAGE_MARKS);
    set_space_mark(reader, builder->rules, "replacement",
                   document_string(reader, component, "replacement"));
    builder->rules->drops_first_marks =
        pipeline_read_prepend_scheme(reader, component) != PREPEND_NEVER;
}

static void read_byte_level(json_reader *reader, json_object *component, void *target) {
    (void)component;
    decoder_builder *builder = target;
    advance(reader, builder, "ByteLevel", STAGE_START, STAGE_START, STAGE_FUSED);
    builder->rules->byte_level = true;
}

static void read_byte_fallback(json_reader *reader, json_object *component, void *target) {
    (void)component;
    decoder_builder *builder = target;
    advance(reader, builder, "ByteFallback", STAGE_START, STAGE_MARKS, STAGE_BYTES);
    builder->rules->byte_fallback = true;
}

static void read_fuse(json_reader *reader, json_object *component, void *builder) {
    (void)component;
    advance(reader, builder, "Fuse", STAGE_START, STAGE_FUSED, STAGE_FUSED);
}

static void read_strip(json_reader *reader, json_object *component, void *target) {
    decoder_builder *builder = target;
    advance(reader, builder, "Strip", STAGE_FUSED, STAGE_FUSED, STAGE_STRIPPED);
    require_space(reader, component, "Strip");
    builder->rules->spaces_to_strip =
        (uint8_t)reader_integer(reader, component, "start", 0, 0, UINT8_MAX);
    int64_t stop = reader_integer(reader, component, "stop", 0, 0, INT32_MAX);
    if (stop != 0)
        reader_fail(reader, BERTH_UNSUPPORTED,
                    "stop is %lld, but Berth runs Strip only at the start of the text",
                    (long long)stop);
}

static const component_type decoder_types[] = {
    {"ByteFallback", read_byte_fallback}, {"ByteLevel", read_byte_level}, {"Fuse", read_fuse},
    {"Metaspace", read_metaspace},        {"Replace", read_replace},      {"Strip", read_strip},
};

berth_status decoder_rules_read(decoder_rules *rules, json_object *root, berth_error *error) {
    static const component_family decoders = {"decoder", "decoders", decoder_types,
                                              COUNT_OF(decoder_types)};
    *rules = (decoder_rules){.space_separated = !json_member(root, "decoder"), .space_mark = -1};
    decoder_builder builder = {.rules = rules};
    return document_read_components(root, &decoders, &builder, error);
}
