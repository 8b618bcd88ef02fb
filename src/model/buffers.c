#include "model/buffers.h"

#include "base/sizes.h"

area carve_rows(size_t *used, size_t rows, size_t width) {
    size_t stride = round_up(width, WIDTH_MULTIPLE);
    return (area){carve(used, size_multiply(rows, stride * sizeof(float))), stride};
}

scratch_layout begin_scratch(const model_config *config, const step_limits *limits, size_t groups) {
    size_t rows = limits->rows;
    scratch_layout at = {.groups = groups};
    at.counts = carve(&at.bytes, sizeof(batch_counts));
    at.tokens = carve(&at.bytes, rows * sizeof(int32_t));
    at.positions = carve(&at.bytes, rows * sizeof(uint32_t));
    at.spans = carve(&at.bytes, 2 * limits->sequences * sizeof(span));
    at.slot_mapping = at.bytes + carve(&at.group_bytes, rows * sizeof(uint32_t));
    at.pages = at.bytes + carve(&at.group_bytes,
                                limits->sequences * limits->sequence_pages * sizeof(uint32_t));
    carve(&at.bytes, groups * at.group_bytes);
    at.batch_bytes = at.bytes;
    at.hidden = carve_rows(&at.bytes, rows, config->hidden);
    at.cos_sin = carve_rows(&at.bytes, rows, 2 * config->rope.pairs);
    at.most_picks = size_min(config->picked_positions, limits->sequence_pages * PAGE_TOKENS);
    at.picks = carve(&at.bytes, size_multiply(rows, at.most_picks * sizeof(uint32_t)));
    return at;
}

tables_layout lay_out_tables(const layout *weights) {
    const model_config *config = weights->config;
    size_t experts = config->layers * config->experts;
    tables_layout at = {.map_stride = 2 + weights->slots - config->experts};
    at.frequencies = carve(&at.bytes, sizeof config->rope.frequencies);
    at.maps = carve(&at.bytes, experts * at.map_stride * sizeof(uint16_t));
    at.load = carve(&at.bytes, experts * sizeof(uint64_t));
    at.graph_room = at.bytes;
    return at;
}

batch batch_in(char *base, const scratch_layout *scratch) {
    return (batch){.counts = (batch_counts *)(base + scratch->counts),
                   .tokens = (int32_t *)(base + scratch->tokens),
                   .positions = (uint32_t *)(base + scratch->positions),
                   .slot_mapping = (uint32_t *)(base + scratch->slot_mapping),
                   .spans = (span *)(base + scratch->spans),
                   .pages = (uint32_t *)(base + scratch->pages),
                   .groups = scratch->groups,
                   .group_stride = scratch->group_bytes / sizeof(uint32_t)};
}
