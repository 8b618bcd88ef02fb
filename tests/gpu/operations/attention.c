/* Keys and values reach each side's cache through its own rotate, and attention reads them back. */
#include <stdio.h>

#include "trial.h"

typedef struct attention_shape {
    size_t heads, kv_heads, head_size, window;
    berth_dtype dtype;
    enum { NO_NORM, EACH_HEAD, ALL_HEADS } norm;
    float clip;
    uint32_t length;
    size_t unturned; /* of a head's values, which RoPE leaves alone */
} attention_shape;

/* It has zero-centred norms, and a gate behind each query. */
static bool is_like_qwen3_5(attention_shape shape) {
    return shape.head_size > 128;
}

static kv_layer empty_cache(trial *self, attention_shape shape, size_t layer_bytes) {
    size_t page_bytes = layer_bytes + 64, pages = divide_up(shape.length, PAGE_TOKENS);
    return (kv_layer){zeros(self, pages * page_bytes),
                      page_bytes,
                      shape.kv_heads,
                      shape.head_size,
                      shape.dtype,
                      0};
}

static rms_norm head_norm(trial *self, attention_shape shape, size_t heads) {
    size_t width = shape.head_size * (shape.norm == ALL_HEADS ? heads : 1);
    return (rms_norm){shape.norm ? random_rows(self, 1, width, BERTH_FLOAT32).data : NULL, 1e-3F,
                      shape.norm && is_like_qwen3_5(shape) ? 1 : 0};
}

/* Fills both caches with one sequence, whose pages are scattered. */
static void rotate_both(trial *self, attention_shape shape, kv_layer cpu_cache, kv_layer cache) {
    size_t rows = shape.length, width = shape.heads * shape.head_size;
    size_t kv_width = shape.kv_heads * shape.head_size, pages = divide_up(rows, PAGE_TOKENS);
    uint32_t *order = random_order(self, pages);
    self->input.pages = zeros(self, (3 + pages) * sizeof *order);
    memcpy(self->input.pages + 3, order, pages * sizeof *order);
    for (size_t i = 0; i < rows; i++)
        self->input.slot_mapping[i] = order[i / PAGE_TOKENS] * PAGE_TOKENS + i % PAGE_TOKENS;
    op card = {.kind = OP_ROPE,
               .rope = {.queries = random_rows(self, rows, width, BERTH_FLOAT32),
                        .keys = random_rows(self, rows, kv_width, BERTH_FLOAT32),
                        .values = random_rows(self, rows, kv_width, BERTH_FLOAT32),
                        .cos_sin = random_rows(self, rows, shape.head_size, BERTH_FLOAT32),
                        .pairs = (shape.head_size - shape.unturned) / 2,
                        .heads = shape.heads,
                        .query_norm = head_norm(self, shape, shape.heads),
                        .key_norm = head_norm(self, shape, shape.kv_heads),
                        .norm_per_head = shape.norm == EACH_HEAD,
                        .clip = shape.clip,
                        .cache = cache}};
    if (is_like_qwen3_5(shape))
        card.rope.gated_queries = random_rows(self, rows, 2 * width, BERTH_FLOAT32);
    /* The last position is seen by no query, though it shares a page with some that are. */
    from_row(card.rope.values, rows - 1).data[0] = NAN;
    from_row(card.rope.values, rows - 1).data[1] = -INFINITY;
    from_row(card.rope.keys, rows - 1).data[0] = INFINITY;
    op cpu = card;
    cpu.rope.cache = cpu_cache;
    cpu.rope.queries = copy_rows(self, card.rope.queries, rows);
    cpu.rope.keys = copy_rows(self, card.rope.keys, rows);
    cpu.rope.values = copy_rows(self, card.rope.values, rows);
    run_on_cpu(self, &cpu, 1);
    run_on_card(self, &card, 1, (setting){.bucket = shape.length + 3});
    expect_close(self, card.rope.queries, cpu.rope.queries, rows, width, 1e-5, "rotated queries");
}

static void add_span(trial *self, uint32_t first_position, uint32_t rows) {
    batch_counts *counts = self->input.counts;
    self->input.spans[counts->spans++] = (span){counts->rows, rows, first_position, 3};
    for (uint32_t i = 0; i < rows; i++)
        self->input.positions[counts->rows++] = first_position + i;
}

/* Runs `count` of the batch's rows from `first` as one span, which must not change their bits. */
static void try_alone(trial *self, op whole, const uint32_t *positions, uint32_t first,
                      uint32_t count, setting how) {
    size_t width = whole.attention.heads * whole.attention.cache.head_size;
    op some = whole;
    some.attention.queries = from_row(whole.attention.queries, first);
    some.attention.output = blank_rows(self, count, width);
    *self->input.counts = (batch_counts){0};
    add_span(self, positions[first], count);
    run_on_card(self, &some, 1, how);
    char name[100];
    snprintf(name, sizeof name, "%u rows from position %u, in a bucket of %u, on %u processors",
             count, positions[first], how.bucket, how.sm_count);
    expect_same(self, some.attention.output, from_row(whole.attention.output, first), count, width,
                name);
}

static void try_one_attention(trial *self, attention_shape shape) {
    begin(self, shape.length, "attention, %zu and %zu heads of %zu, window %zu, %s", shape.heads,
          shape.kv_heads, shape.head_size, shape.window, dtype_name(shape.dtype));
    kv_layer cpu_cache = empty_cache(
        self, shape, self->cpu.kv_layer_bytes(shape.kv_heads, shape.head_size, shape.dtype));
    kv_layer cache =
        empty_cache(self, shape, gpu_kv_layer_bytes(shape.kv_heads, shape.head_size, shape.dtype));
    rotate_both(self, shape, cpu_cache, cache);

    /* A prompt's start, a chunk that ends the sequence, and two short spans. Together they must
     * have no more rows than the sequence. */
    bool has_room = self->large && shape.length > 1000;
    const uint32_t start = has_room ? 200 : 70, chunk = has_room ? 100 : 22;
    *self->input.counts = (batch_counts){0};
    add_span(self, 0, start);
    add_span(self, shape.length - 1 - chunk, chunk);
    add_span(self, shape.length / 2, 1);
    add_span(self, 126, 3);
    size_t rows = self->input.counts->rows, width = shape.heads * shape.head_size;
    op card = {.kind = OP_ATTENTION,
               .attention = {.queries = random_rows(self, rows, width, shape.dtype),
                             .output = blank_rows(self, rows + 1, width),
                             .heads = shape.heads,
                             .window = shape.window,
                             /* So steep that a few positions matter, and a wrong one shows. */
                             .scale = 8 / sqrtf((float)shape.head_size),
                             .cache = cache}};
    /* Sinks go with the shapes that have no norm. Some outweigh all the positions. */
    float *sinks = random_rows(self, 1, shape.heads, BERTH_FLOAT32).data;
    for (size_t head = 0; shape.norm == NO_NORM && head < shape.heads; head++)
        sinks[head] = 6 + 4 * sinks[head];
    card.attention.sinks = shape.norm == NO_NORM ? sinks : NULL;
    op cpu = card;
    cpu.attention.cache = cpu_cache;
    cpu.attention.output = blank_rows(self, rows + 1, width);
    run_on_cpu(self, &cpu, 1);
    run_on_card(self, &card, 1, (setting){.bucket = (uint32_t)round_up(rows, 128)});
    /* The card rounds each position's weight to the cache's format. */
    expect_close(self, card.attention.output, cpu.attention.output, rows + 1, width,
                 shape.dtype == BERTH_FLOAT16 ? 0x1p-8 : 0x1p-5, "against the CPU");

    const uint32_t *positions = copy_of(self, self->input.positions, rows * sizeof *positions);
    uint32_t last = start + chunk - 1;
    /* One multiprocessor cuts a sequence at most at its partitions. A few cut those into pieces,
     * and many into single KV tiles. */
    try_alone(self, card, positions, 0, 1, (setting){.bucket = 1});
    try_alone(self, card, positions, 62, 4, (setting){.bucket = 4, .sm_count = 1});
    try_alone(self, card, positions, 57, 11, (setting){.bucket = 16});
    try_alone(self, card, positions, start, 1, (setting){.bucket = 1, .sm_count = 1});
    try_alone(self, card, positions, last, 1, (setting){.bucket = 1, .sm_count = 9999});
    try_alone(self, card, positions, last - 2, 2, (setting){.bucket = 2, .sm_count = 9999});
    try_alone(self, card, positions, last - 1, 1,
              (setting){.bucket = 1, .sm_count = 2 * (uint32_t)shape.kv_heads});
    try_alone(self, card, positions, last - 8, 9, (setting){.bucket = 9, .sm_count = 7});
    /* With two warpgroups, of which the second may have nothing to do. */
    try_alone(self, card, positions, 1, start - 1, (setting){128, .sm_count = 1, .logits = 1});
    try_alone(self, card, positions, last, 1, (setting){128, .sm_count = 1, .logits = 1});
}

/* Cut at every partition, these rows would need more partial results than the workspace has. So
 * their first sections are longer, and the last rows have one more behind that. */
static void try_too_many_sections(trial *self) {
    enum { LENGTH = 2070, ROWS = 1040, SIZE = 16 };
    attention_shape shape = {1, 1, SIZE, .dtype = BERTH_FLOAT16, .length = LENGTH};
    begin(self, LENGTH, "attention, too many sections");
    kv_layer cpu_cache = empty_cache(self, shape, self->cpu.kv_layer_bytes(1, SIZE, shape.dtype));
    kv_layer cache = empty_cache(self, shape, gpu_kv_layer_bytes(1, SIZE, shape.dtype));
    rotate_both(self, shape, cpu_cache, cache);
    *self->input.counts = (batch_counts){0};
    add_span(self, LENGTH - 1 - ROWS, ROWS);
    op card = {OP_ATTENTION, .attention = {random_rows(self, ROWS, SIZE, shape.dtype),
                                           blank_rows(self, ROWS, SIZE), 1, .scale = 2, cache}};
    run_on_card(self, &card, 1, (setting){.bucket = ROWS});
    const uint32_t *positions = copy_of(self, self->input.positions, ROWS * sizeof *positions);
    try_alone(self, card, positions, 0, 1, (setting){.bucket = 1});
    try_alone(self, card, positions, ROWS - 30, 30, (setting){.bucket = 32});
}

/* One position of three is out of float16's range. Exactly the queries that see it give NaN. */
static void try_range(trial *self, const char *what, float key, float value, float query) {
    enum { ROWS = 3, HEADS = 2, SIZE = 16, WIDTH = HEADS * SIZE };
    attention_shape shape = {HEADS, HEADS, SIZE, .dtype = BERTH_FLOAT16, .length = ROWS};
    begin(self, ROWS, "range, %s", what);
    self->input.pages = zeros(self, 4 * sizeof(uint32_t));
    *self->input.counts = (batch_counts){0};
    add_span(self, 0, ROWS);
    for (size_t side = 0; side < 2; side++) {
        kv_layer cache = empty_cache(
            self, shape,
            (side ? gpu_kv_layer_bytes : self->cpu.kv_layer_bytes)(HEADS, SIZE, shape.dtype));
        rope_op rope = {random_rows(self, ROWS, WIDTH, BERTH_FLOAT32),
                        random_rows(self, ROWS, WIDTH, BERTH_FLOAT32),
                        random_rows(self, ROWS, WIDTH, BERTH_FLOAT32),
                        random_rows(self, ROWS, SIZE, BERTH_FLOAT32),
                        .pairs = SIZE / 2,
                        .heads = HEADS,
                        .cache = cache};
        for (size_t i = 0; i < WIDTH; i++) {
            from_row(rope.keys, 1).data[i] *= key;
            from_row(rope.values, 1).data[i] *= value;
            from_row(rope.queries, 1).data[i] *= query;
        }
        for (uint32_t row = 0; row < ROWS; row++)
            self->input.slot_mapping[row] = row;
        activations output = blank_rows(self, ROWS, WIDTH);
        op steps[] = {
            {OP_ROPE, .rope = rope},
            {OP_ATTENTION, .attention = {rope.queries, output, HEADS, .scale = 0.25F, cache}}};
        if (side)
            run_on_card(self, steps, COUNT_OF(steps), (setting){.bucket = 4});
        else
            run_on_cpu(self, steps, COUNT_OF(steps));
        bool is_lost = strcmp(what, "a token that vanishes") != 0;
        const bool spoiled[ROWS] = {false, is_lost, is_lost && query == 1};
        for (size_t row = 0; row < ROWS; row++)
            expect(self,
                   (bool)isnan(root_mean_square(from_row(output, row).data, WIDTH)) == spoiled[row],
                   "on the %s, row %zu %s NaN", side ? "card" : "CPU", row,
                   spoiled[row] ? "is not" : "is");
    }
}

void try_attention(trial *self) {
    try_range(self, "a large key", 1e7F, 1, 1);
    try_range(self, "a large value", 1, 1e7F, 1);
    try_range(self, "a large query", 1, 1, 1e7F);
    try_range(self, "faint values", 1, 1e-6F, 1);
    try_range(self, "a token that vanishes", 1e-6F, 1e-6F, 1);
    try_too_many_sections(self);
    static const attention_shape small[] = {
        {2, 1, 128, 0, BERTH_FLOAT16, EACH_HEAD, 0, 1035, 0},
        {2, 1, 16, 0, BERTH_BFLOAT16, NO_NORM, 0, 2060, 0},
        {6, 2, 24, 100, BERTH_FLOAT16, ALL_HEADS, 0.7F, 1035, 0},
        {10, 1, 66, 5, BERTH_BFLOAT16, ALL_HEADS, 0, 310, 0},
        {3, 3, 64, 70, BERTH_FLOAT16, NO_NORM, 0, 1100, 0},
        {2, 1, 100, 0, BERTH_FLOAT16, EACH_HEAD, 0, 140, 30},
        {2, 1, 256, 0, BERTH_FLOAT16, EACH_HEAD, 0, 1035, 192},
        {2, 2, 150, 0, BERTH_BFLOAT16, NO_NORM, 0, 140, 150},
    };
    static const attention_shape large[] = {{32, 4, 128, 0, BERTH_FLOAT16, EACH_HEAD, 0, 5130, 0},
                                            {64, 4, 128, 0, BERTH_BFLOAT16, EACH_HEAD, 0, 2100, 0},
                                            {16, 2, 256, 0, BERTH_FLOAT16, EACH_HEAD, 0, 3100, 192},
                                            {16, 8, 64, 2000, BERTH_FLOAT16, NO_NORM, 0, 4100, 0}};
    for (size_t i = 0; i < COUNT_OF(small); i++)
        try_one_attention(self, small[i]);
    for (size_t i = 0; self->large && i < COUNT_OF(large); i++)
        try_one_attention(self, large[i]);
}
