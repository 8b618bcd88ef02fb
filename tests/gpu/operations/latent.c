/* Latent attention and its indexer. Both sides lay a latent cache out alike, so once the card's
 * keys have been compared with the CPU's, both attend over the card's. */
#include "trial.h"

typedef struct latent_shape {
    size_t heads, latent, rotary;
    berth_dtype dtype;
    uint32_t length;
    size_t most_picks; /* 0 for no indexer */
} latent_shape;

enum { FIRST_PAGE = 3 };

static char *line_in(const kv_layer *cache, size_t slot) {
    return cache->data + slot / PAGE_TOKENS * cache->page_bytes +
           slot % PAGE_TOKENS * 2 * LATENT_LINE(cache->head_size);
}

static kv_layer empty_cache(trial *self, latent_shape shape) {
    size_t size = shape.latent + shape.rotary,
           bytes = (size_t)PAGE_TOKENS * 2 * LATENT_LINE(size) + 64;
    return (kv_layer){
        zeros(self, divide_up(shape.length, PAGE_TOKENS) * bytes), bytes, 1, size, shape.dtype, 0};
}

static activations cached_rows(trial *self, kv_layer cache, size_t rows) {
    activations lines = blank_rows(self, rows, cache.head_size);
    for (size_t row = 0; row < rows; row++) {
        size_t slot = self->input.slot_mapping[row];
        floats_convert(from_row(lines, row).data, BERTH_FLOAT32, line_in(&cache, slot), cache.dtype,
                       LATENT_LINE(cache.head_size));
    }
    return lines;
}

static void scatter_pages(trial *self, size_t rows) {
    size_t pages = divide_up(rows, PAGE_TOKENS);
    uint32_t *order = random_order(self, pages);
    self->input.pages = zeros(self, (FIRST_PAGE + pages) * sizeof *order);
    memcpy(self->input.pages + FIRST_PAGE, order, pages * sizeof *order);
    for (size_t i = 0; i < rows; i++)
        self->input.slot_mapping[i] = order[i / PAGE_TOKENS] * PAGE_TOKENS + i % PAGE_TOKENS;
}

/* As MLA has it, or as its indexer does. The last key is out of range, and the last query. */
static void try_rope(trial *self, latent_shape shape, bool is_indexers) {
    size_t rows = shape.length, size = shape.latent + shape.rotary, width = shape.heads * size;
    begin(self, rows, "latent rope, %zu and %zu, %d", shape.latent, shape.rotary, is_indexers);
    scatter_pages(self, rows);
    latent_rope_op job = {.keys = random_rows(self, rows, size, BERTH_FLOAT32),
                          .cos_sin = random_rows(self, rows, shape.rotary, BERTH_FLOAT32),
                          .normed = is_indexers ? size : shape.latent,
                          .norm = {random_rows(self, 1, size, BERTH_FLOAT32).data, 1e-3F, 0},
                          .norm_bias =
                              is_indexers ? random_rows(self, 1, size, BERTH_FLOAT32).data : NULL,
                          .first_turned = is_indexers ? 0 : shape.latent,
                          .pairs = shape.rotary / 2,
                          .turns_neighbours = shape.heads % 2,
                          .heads = shape.heads,
                          .rotary = random_rows(self, rows, width, BERTH_FLOAT32),
                          .rotary_stride = is_indexers ? size : shape.rotary + 1,
                          .queries = random_rows(self, rows, width, BERTH_FLOAT32)};
    from_row(job.keys, rows - 1).data[size - 1] = INFINITY;
    from_row(job.queries, rows - 1).data[is_indexers ? size - 1 : 1] = INFINITY;
    activations queries[2], lines[2];
    for (size_t side = 0; side < 2; side++) {
        op step = {OP_LATENT_ROPE, .latent_rope = job};
        latent_rope_op *own = &step.latent_rope;
        own->keys = copy_rows(self, job.keys, rows);
        own->queries = queries[side] = copy_rows(self, job.queries, rows);
        own->rotary = is_indexers ? own->queries : job.rotary;
        own->cache = empty_cache(self, shape);
        if (side)
            run_on_card(self, &step, 1, (setting){.bucket = shape.length + 3});
        else
            run_on_cpu(self, &step, 1);
        lines[side] = cached_rows(self, own->cache, rows);
        const float *last = from_row(lines[side], rows - 1).data;
        expect(self,
               isnan(last[job.first_turned]) &&
                   (is_indexers || root_mean_square(last, shape.latent) == 0) &&
                   isnan(*from_row(queries[side], rows - 1).data),
               "on the %s, what is out of range is not marked", side ? "card" : "CPU");
    }
    expect_close(self, queries[1], queries[0], rows - 1, width, 1e-5, "rotated queries");
    expect_close(self, lines[1], lines[0], rows - 1, LATENT_LINE(size),
                 shape.dtype == BERTH_FLOAT16 ? 0x1p-10 : 0x1p-7, "cached keys, within a step");
}

static void add_span(trial *self, uint32_t first_position, uint32_t rows) {
    batch_counts *counts = self->input.counts;
    self->input.spans[counts->spans++] = (span){counts->rows, rows, first_position, FIRST_PAGE};
    for (uint32_t i = 0; i < rows; i++)
        self->input.positions[counts->rows++] = first_position + i;
}

/* Halves from -1 to 1, whose sums are exact in any order, and often tie. */
static void coarsen(float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = rintf(2 * values[i]) / 2;
}

/* The last position is seen by no query, though it shares a page with some that are. */
static kv_layer random_cache(trial *self, latent_shape shape, bool is_coarse) {
    kv_layer cache = empty_cache(self, shape);
    for (size_t at = 0; at < shape.length; at++) {
        size_t slot = self->input.slot_mapping[at];
        for (size_t i = 0; i < cache.head_size; i++) {
            float value = at + 1 < shape.length ? random_value(self, shape.dtype) : NAN;
            coarsen(&value, is_coarse);
            float_store(line_in(&cache, slot), shape.dtype, i, value);
        }
    }
    return cache;
}

/* A position is picked if fewer than `most` have a better score, or the same at a lower position.
 */
static void check_picks(trial *self, const pick_op *job, size_t row, size_t index) {
    const float *scores = from_row(job->scores, index).data;
    size_t seen = self->input.positions[row] + 1, count = 0;
    bool are_right = true;
    for (size_t at = 0; at < seen; at++) {
        size_t better = 0;
        for (size_t other = 0; other < seen; other++)
            better += scores[other] > scores[at] || (scores[other] == scores[at] && other < at);
        if (better < job->picks.most)
            are_right &= job->picks.data[row * job->picks.most + count++] == at;
    }
    expect(self, are_right && count == job->picks.most, "row %zu has other picks than its best",
           row);
}

/* Row 0 sees few positions, and the last row has a query that is NaN. */
static position_lists try_picking(trial *self, latent_shape shape) {
    enum { SCORE_ROWS = 4 };
    size_t rows = self->input.counts->rows, bytes = rows * shape.most_picks * sizeof(uint32_t);
    size_t width = shape.heads * (shape.latent + shape.rotary), sound = bytes - bytes / rows;
    pick_op job = {.queries = random_rows(self, rows, width, BERTH_FLOAT32),
                   .weights = random_rows(self, rows, shape.heads, BERTH_FLOAT32),
                   .heads = shape.heads,
                   .cache = random_cache(self, shape, true),
                   .score_rows = SCORE_ROWS};
    coarsen(job.queries.data, rows * job.queries.stride);
    coarsen(job.weights.data, rows * job.weights.stride);
    memset(from_row(job.weights, rows - 3).data, 0, shape.heads * sizeof(float)); /* all tie */
    from_row(job.queries, rows - 1).data[0] = NAN;
    const uint32_t *expected = NULL;
    for (uint32_t side = 0; side < 3; side++) {
        job.scores = blank_rows(self, SCORE_ROWS, shape.length);
        job.picks = (position_lists){zeros(self, bytes), shape.most_picks};
        job.spoiled = random_rows(self, rows, 1, BERTH_FLOAT32);
        op step = {OP_PICK, .pick = job};
        if (side)
            run_on_card(self, &step, 1,
                        (setting){.bucket = (uint32_t)rows + side, .sm_count = side - 1});
        else
            run_on_cpu(self, &step, 1);
        expected = side ? expected : job.picks.data;
        expect(self, memcmp(job.picks.data, expected, sound) == 0, "the card picks otherwise");
        for (size_t row = rows - 3; row < rows - 1; row++)
            check_picks(self, &job, row, row % SCORE_ROWS);
        for (size_t row = 0; row < rows; row++)
            expect(self, (bool)isnan(*from_row(job.spoiled, row).data) == (row + 1 == rows),
                   "row %zu is wrongly spoiled, or not", row);
    }
    return job.picks;
}

static void try_attending(trial *self, latent_shape shape) {
    size_t size = shape.latent + shape.rotary, width = shape.heads * shape.latent;
    begin(self, shape.length, "latent attention, %zu heads of %zu, %zu picks", shape.heads, size,
          shape.most_picks);
    scatter_pages(self, shape.length);
    *self->input.counts = (batch_counts){0};
    add_span(self, 0, 2);
    add_span(self, 29, 7);
    add_span(self, shape.length - 4, 3);
    size_t rows = self->input.counts->rows;
    op card = {.kind = OP_ATTENTION,
               .attention = {.queries = random_rows(self, rows, shape.heads * size, shape.dtype),
                             .output = blank_rows(self, rows + 1, width),
                             .heads = shape.heads,
                             /* So steep that a few positions matter, and a wrong one shows. */
                             .scale = 8 / sqrtf((float)size),
                             .cache = random_cache(self, shape, false),
                             .latent = shape.latent}};
    if (shape.most_picks)
        card.attention.picks = try_picking(self, shape);
    op cpu = card, alone = card;
    cpu.attention.output = blank_rows(self, rows + 1, width);
    run_on_cpu(self, &cpu, 1);
    run_on_card(self, &card, 1, (setting){.bucket = 16});
    /* The card rounds each position's weight to the cache's format. */
    expect_close(self, card.attention.output, cpu.attention.output, rows + 1, width,
                 shape.dtype == BERTH_FLOAT16 ? 0x1p-8 : 0x1p-5, "against the CPU");

    /* These cut the sequence at its partitions, into pieces, and into single KV tiles. */
    static const uint32_t sm_counts[] = {1, 5, 9999};
    for (size_t i = 0; i < COUNT_OF(sm_counts); i++) {
        *self->input.counts = (batch_counts){0};
        add_span(self, shape.length - 3, 1);
        alone.attention.queries = from_row(card.attention.queries, rows - 2);
        alone.attention.output = blank_rows(self, 1, width);
        if (shape.most_picks)
            alone.attention.picks.data = card.attention.picks.data + (rows - 2) * shape.most_picks;
        run_on_card(self, &alone, 1, (setting){.bucket = 1, .sm_count = sm_counts[i]});
        expect_same(self, alone.attention.output, from_row(card.attention.output, rows - 2), 1,
                    width, "a row alone");
    }
}

/* Inputs and the twin's weights are exact in bfloat16, so only the order of the sums differs. */
static void try_per_head(trial *self, op_kind kind, const named_format *format, size_t heads,
                         size_t key, size_t value, size_t latent) {
    enum { ROWS = 35, ALONE = 33 };
    begin(self, ROWS, "per head, %d, %s, %zu", (int)kind, format->name, latent);
    twin_matrix twins = random_matrix(self, heads * (key + value), latent, format->format, 1, 0);
    size_t inputs = kind == OP_ABSORB ? key : latent, outputs = kind == OP_ABSORB ? latent : value;
    op step = {kind,
               .per_head = {.weights = twins.cpu,
                            .heads = heads,
                            .head_rows = key + value,
                            .first_row = kind == OP_ABSORB ? 0 : key,
                            .rows = kind == OP_ABSORB ? key : value,
                            .input = random_rows(self, ROWS, heads * (inputs + 1), BERTH_BFLOAT16),
                            .input_stride = inputs + 1,
                            .output_stride = outputs}};
    activations expected = step.per_head.output =
        blank_rows(self, ROWS + 1, heads * expand_room(outputs));
    run_on_cpu(self, &step, 1);
    step.per_head.weights = twins.card;
    activations found = step.per_head.output = blank_rows(self, ROWS + 1, heads * outputs);
    run_on_card(self, &step, 1, (setting){.bucket = 128});
    expect_close(self, found, expected, ROWS + 1, heads * outputs, 1e-5, "against the CPU");

    self->input.counts->rows = 1;
    step.per_head.input = from_row(step.per_head.input, ALONE);
    step.per_head.output = blank_rows(self, 1, heads * outputs);
    run_on_card(self, &step, 1, (setting){.bucket = 1});
    expect_same(self, step.per_head.output, from_row(found, ALONE), 1, heads * outputs,
                "a row alone");
}

void try_latent(trial *self) {
    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        try_per_head(self, i % 2 ? OP_ABSORB : OP_EXPAND, &formats[i], 3, 21, 19, 70);
        if (self->large || i == 0)
            try_per_head(self, i % 2 ? OP_EXPAND : OP_ABSORB, &formats[i], 2, 128, 64,
                         self->large ? 512 : 40);
    }
    static const latent_shape small[] = {{3, 27, 6, BERTH_FLOAT16, 1100, 0},
                                         {5, 140, 4, BERTH_BFLOAT16, 530, 0},
                                         {20, 40, 10, BERTH_BFLOAT16, 700, 33},
                                         {2, 30, 2, BERTH_FLOAT16, 70, 1},
                                         {2, MAX_HEAD_SIZE, 128, BERTH_FLOAT16, 40, 0}};
    static const latent_shape large[] = {{128, 512, 64, BERTH_FLOAT16, 3000, 0},
                                         {64, 64, 64, BERTH_BFLOAT16, 8000, 2048}};
    for (size_t i = 0; i < COUNT_OF(small); i++) {
        latent_shape brief = small[i];
        brief.length = 20;
        try_rope(self, brief, brief.most_picks > 0);
        try_attending(self, small[i]);
    }
    for (size_t i = 0; self->large && i < COUNT_OF(large); i++)
        try_attending(self, large[i]);
}
