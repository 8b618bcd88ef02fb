#include "text/tokenizer/post_processor.h"

#include "base/sizes.h"
#include "text/tokenizer/document.h"

enum { MOST_TOKENS_A_SIDE = 256 };

typedef struct template_builder {
    post_processor *result;
    const vocabulary *vocabulary;
    bool has_text; /* the template's Sequence has been seen */
} template_builder;

static void add_special_token(json_reader *reader, template_builder *builder,
                              json_object *special_tokens, const char *name) {
    buffer *side = builder->has_text ? &builder->result->after : &builder->result->before;
    json_object *ids = reader_array(reader, json_member(special_tokens, name), "ids");
    if (!ids)
        reader_fail(reader, BERTH_INVALID,
                    "single names \"%.60s\", which has no ids in special_tokens", name);
    if (side->length / sizeof(int32_t) + json_length(ids) > MOST_TOKENS_A_SIDE)
        reader_fail(reader, BERTH_UNSUPPORTED, "single adds more than %d tokens on one side",
                    MOST_TOKENS_A_SIDE);
    for (size_t i = 0; i < json_length(ids) && reader->status == BERTH_OK; i++) {
        json_object *value = json_object_array_get_idx(ids, i);
        int64_t id = NO_TOKEN;
        if (!json_whole_number(value, &id) || !vocabulary_has(builder->vocabulary, id))
            reader_fail(reader, BERTH_INVALID,
                        "special_tokens gives \"%.60s\" the id %.60s, which no token has", name,
                        json_object_to_json_string(value));
        buffer_append(side, &(int32_t){(int32_t)id}, sizeof(int32_t));
    }
    if (side->failed)
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for special_tokens");
}

static void read_template(json_reader *reader, json_object *component, void *target) {
    template_builder *builder = target;
    if (builder->has_text)
        reader_fail(reader, BERTH_UNSUPPORTED, "Berth runs only one TemplateProcessing");
    json_object *items = reader_array(reader, component, "single");
    json_object *special_tokens = reader_object(reader, component, "special_tokens");
    for (size_t i = 0; i < json_length(items) && reader->status == BERTH_OK; i++) {
        json_object *item = json_object_array_get_idx(items, i);
        json_object *special = reader_object(reader, item, "SpecialToken");
        json_object *sequence = reader_object(reader, item, "Sequence");
        if (special)
            add_special_token(reader, builder, special_tokens,
                              document_string(reader, special, "id"));
        else if (!sequence || strcmp(document_string(reader, sequence, "id"), "A") != 0)
            reader_fail(reader, BERTH_INVALID, "single[%zu] must be a SpecialToken or Sequence A",
                        i);
        else if (builder->has_text)
            reader_fail(reader, BERTH_UNSUPPORTED,
                        "single repeats Sequence A, but Berth writes the text once");
        else
            builder->has_text = true;
    }
    if (!builder->has_text)
        reader_fail(reader, BERTH_INVALID, "single must be a list that holds Sequence A");
}

static const component_type processor_types[] = {
    {"ByteLevel", NULL}, /* it only trims offsets, which Berth does not report */
    {"TemplateProcessing", read_template},
};

berth_status post_processor_read(post_processor *self, json_object *root, const vocabulary *tokens,
                                 berth_error *error) {
    static const component_family processors = {"post_processor", "processors", processor_types,
                                                COUNT_OF(processor_types)};
    template_builder builder = {.result = self, .vocabulary = tokens};
    return document_read_components(root, &processors, &builder, error);
}

void post_processor_free(post_processor *self) {
    buffer_free(&self->before);
    buffer_free(&self->after);
}
