/* Embed, route and combine. Each has one kernel, which takes a row at a time. */
#include "trial.h"

enum { ROWS = 11, BUCKET = 16 };

static void run_both(trial *self, op cpu, op card) {
    run_on_cpu(self, &cpu, 1);
    run_on_card(self, &card, 1, (setting){.bucket = BUCKET});
}

static void try_embed(trial *self, const named_format *kind) {
    enum { TOKENS = 43, WIDTH = 300, PAIRS = 12 };
    begin(self, ROWS, "embed, %s", kind->name);
    twin_matrix table = random_matrix(self, TOKENS, WIDTH, kind->format, 1, 0);
    float *frequencies = zeros(self, PAIRS * sizeof *frequencies);
    for (size_t i = 0; i < PAIRS; i++)
        frequencies[i] = powf(1e4F, -(float)i / PAIRS);
    for (size_t row = 0; row < ROWS; row++) {
        self->input.tokens[row] = (int32_t)(row ? pick(self, 0, TOKENS - 1) : TOKENS - 1);
        self->input.positions[row] = (uint32_t)pick(self, 0, (size_t)1 << (2 * row + 4));
    }
    op steps[2];
    for (size_t side = 0; side < 2; side++)
        steps[side] = (op){.kind = OP_EMBED,
                           .embed = {.table = side ? table.card : table.cpu,
                                     .scale = 12,
                                     .output = blank_rows(self, ROWS + 1, WIDTH),
                                     .frequencies = frequencies,
                                     .pairs = PAIRS,
                                     .rope_scale = 1.25F,
                                     .cos_sin = blank_rows(self, ROWS + 1, (size_t)2 * PAIRS)}};
    run_both(self, steps[0], steps[1]);
    /* Only the CPU's twin of a quantized table was rounded. */
    expect_close(self, steps[1].embed.output, steps[0].embed.output, ROWS + 1, WIDTH,
                 kind->format.codes ? 0x1p-8 : 0, "embeddings");
    expect_close(self, steps[1].embed.cos_sin, steps[0].embed.cos_sin, ROWS + 1, (size_t)2 * PAIRS,
                 2e-7, "rotations");
}

static uint16_t *random_map(trial *self, size_t experts, size_t stride) {
    uint16_t *map = zeros(self, experts * stride * sizeof *map);
    for (size_t i = 0; i < experts * stride; i++)
        map[i] = (uint16_t)(i % stride ? pick(self, 0, 999) : pick(self, 1, stride - 1));
    return map;
}

static void try_route(trial *self, router_config router, bool mapped) {
    size_t experts = router.experts, per_token = router.per_token;
    begin(self, ROWS, "route, %zu of %zu", per_token, experts);
    enum { PAGES = 3, MAP_STRIDE = 4 };
    size_t page_bytes = PAGE_TOKENS * per_token * sizeof(uint16_t) + 32, count = ROWS * per_token;
    activations scores = random_rows(self, ROWS, experts, BERTH_FLOAT32);
    for (size_t i = 0; i < experts; i++) { /* ties, and zeros of both signs */
        scores.data[i] = roundf(scores.data[i] * 2);
        from_row(scores, 1).data[i] *= 200;
    }
    memcpy(self->input.slot_mapping, random_order(self, (size_t)PAGES * PAGE_TOKENS),
           ROWS * sizeof(uint32_t));
    const float *bias = random_rows(self, 1, experts, BERTH_BFLOAT16).data;
    const uint16_t *map = mapped ? random_map(self, experts, MAP_STRIDE) : NULL;
    op steps[2];
    for (size_t side = 0; side < 2; side++)
        steps[side] = (op){.kind = OP_ROUTE,
                           .route = {scores, router, bias, blank_rows(self, ROWS, experts), map,
                                     MAP_STRIDE, zeros(self, experts * sizeof(uint64_t)),
                                     zeros(self, (count + 1) * sizeof(expert_choice)),
                                     zeros(self, PAGES * page_bytes), page_bytes}};
    run_both(self, steps[0], steps[1]);
    const route_op *cpu = &steps[0].route, *card = &steps[1].route;
    size_t same = 0;
    while (same <= count && card->choices[same].slot == cpu->choices[same].slot &&
           fabsf(card->choices[same].weight - cpu->choices[same].weight) <=
               1e-5F * cpu->choices[same].weight)
        same++;
    expect(self, same > count, "choice %zu differs", same);
    expect(self, memcmp(card->record, cpu->record, PAGES * page_bytes) == 0, "the records differ");
    expect(self, memcmp(card->load, cpu->load, experts * sizeof(uint64_t)) == 0, "loads differ");

    /* Whatever the scores are, the choices must be safe to follow. */
    steps[1].route.map = NULL;
    for (size_t i = 0; i < experts; i++)
        scores.data[i] = i % 3 || router.is_sigmoid
                             ? float_from_bits(i % 2 ? 0x7fffffff : 0xffffffff)
                             : -INFINITY;
    run_on_card(self, &steps[1], 1, (setting){.bucket = BUCKET});
    bool *taken = zeros(self, experts), sound = true;
    for (size_t i = 0; sound && i < per_token; i++) {
        uint32_t expert = card->choices[i].slot;
        sound = expert < experts && !taken[expert];
        taken[sound ? expert : 0] = true;
    }
    expect(self, sound, "scores that are NaN don't give distinct experts");
    size_t kv_slot = self->input.slot_mapping[0];
    const uint16_t *record = (const uint16_t *)(card->record + kv_slot / PAGE_TOKENS * page_bytes);
    expect(self, record[kv_slot % PAGE_TOKENS * per_token] == NO_EXPERT,
           "NaN is recorded as a route");
}

static void try_combine(trial *self, size_t width, size_t per_token, bool has_extras) {
    begin(self, ROWS, "combine, %zu of %zu", per_token, width);
    size_t count = ROWS * per_token;
    const uint32_t *places = random_order(self, count);
    activations hidden = random_rows(self, ROWS + 1, width, BERTH_FLOAT32);
    op steps[2];
    expert_choice *choices = zeros(self, count * sizeof *choices);
    for (size_t i = 0; i < count; i++)
        choices[i].weight = random_value(self, BERTH_FLOAT32);
    combine_op job = {.outputs = random_rows(self, count, width, BERTH_BFLOAT16),
                      .choices = choices,
                      .per_token = per_token,
                      .width = width,
                      .scale = 0.3F};
    if (has_extras) {
        job.places = places;
        job.shared = random_rows(self, ROWS, width, BERTH_FLOAT32);
        if (per_token > 1)
            job.shared_gate = random_rows(self, ROWS, 1, BERTH_FLOAT32);
    }
    for (size_t side = 0; side < 2; side++) {
        job.hidden = copy_rows(self, hidden, ROWS + 1);
        steps[side] = (op){.kind = OP_COMBINE, .combine = job};
    }
    steps[1].combine.outputs = copy_rows(self, job.outputs, count);
    narrow_outputs(steps[1].combine.outputs, count);
    run_both(self, steps[0], steps[1]);
    expect_same(self, job.hidden, steps[0].combine.hidden, ROWS + 1, width, "combined rows");
}

void try_rows(trial *self) {
    for (size_t i = 0; i < FORMAT_COUNT; i++)
        try_embed(self, &formats[i]);
    try_route(self, (router_config){128, 8, .renormalize = true}, true);
    try_route(self, (router_config){60, 4, .renormalize = false}, true);
    try_route(self, (router_config){300, MAX_EXPERTS_PER_TOKEN, .renormalize = true}, false);
    try_route(self, (router_config){3, 3, .renormalize = false}, false);
    try_route(self, (router_config){256, 8, true, true, 8, 4, 2.5F}, true);
    try_route(self, (router_config){160, 40, false, true, 1, 1, 1.8F}, false);
    try_route(self, (router_config){64, 2, true, true, MAX_EXPERT_GROUPS, 1, 1}, true);
    try_combine(self, 2048, 8, false);
    try_combine(self, 1030, 11, true);
    try_combine(self, 7, 1, true);
}
