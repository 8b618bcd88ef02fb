/* What only shows when operations run together, and what the kernels refuse. */
#include "trial.h"

enum { HIDDEN = 96, WIDTH = 32, EXPERTS = 16, PER_TOKEN = 2, STEPS = 11 };

static matrix weights_of(trial *self, size_t rows, size_t columns, size_t count) {
    return random_matrix(self, rows, columns, formats[0].format, count,
                         slot_stride(self, HIDDEN, HIDDEN))
        .card;
}

/* Its hidden state is read three times as it is, and again after each of three changes. Only
 * the last experts are followed at once by their sum. */
static void make_layer(trial *self, op steps[STEPS], activations hidden, size_t rows) {
    rms_norm norm = {random_rows(self, 1, HIDDEN, BERTH_FLOAT32).data, 1e-5F, 0};
    activations scores = blank_rows(self, rows, EXPERTS), inner = blank_rows(self, rows, WIDTH);
    activations outputs = blank_rows(self, rows * PER_TOKEN, HIDDEN);
    expert_choice *choices = zeros(self, rows * PER_TOKEN * sizeof *choices);
    size_t page_bytes = (size_t)PAGE_TOKENS * PER_TOKEN * sizeof(uint16_t);
    for (uint32_t row = 0; row < rows; row++)
        self->input.slot_mapping[row] = row;
    op widen = {
        .kind = OP_LINEAR,
        .linear = {hidden, norm, 1, {weights_of(self, WIDTH, HIDDEN, 1)}, {inner}, .scale = 1}};
    steps[0] = (op){
        .kind = OP_LINEAR,
        .linear = {hidden, norm, 1, {weights_of(self, EXPERTS, HIDDEN, 1)}, {scores}, .scale = 1}};
    steps[1] = (op){.kind = OP_ROUTE,
                    .route = {scores,
                              {.experts = EXPERTS, .per_token = PER_TOKEN},
                              .choices = choices,
                              .record = zeros(self, divide_up(rows, PAGE_TOKENS) * page_bytes),
                              .page_bytes = page_bytes}};
    steps[2] = (op){.kind = OP_EXPERTS,
                    .experts = {hidden, norm, choices, PER_TOKEN, EXPERTS,
                                weights_of(self, WIDTH, HIDDEN, EXPERTS),
                                weights_of(self, WIDTH, HIDDEN, EXPERTS),
                                weights_of(self, HIDDEN, WIDTH, EXPERTS),
                                slot_stride(self, HIDDEN, HIDDEN),
                                blank_rows(self, rows * PER_TOKEN, WIDTH), outputs, .clamp = {0}}};
    steps[3] = steps[5] = widen;
    steps[4] =
        (op){.kind = OP_COMBINE,
             .combine = {outputs, NULL, choices, PER_TOKEN, HIDDEN, .scale = 1, .hidden = hidden}};
    steps[6] = (op){
        .kind = OP_LINEAR,
        .linear = {inner, {0}, 1, {weights_of(self, HIDDEN, WIDTH, 1)}, {hidden}, EPILOGUE_ADD, 1}};
    steps[7] = steps[10] = widen;
    steps[8] = steps[2];
    steps[9] = steps[4];
}

enum { GEMM_LAUNCHES = 21 };

/* In one segment, launches overlap, share what was narrowed, and with few rows are fused, which
 * takes NVIDIA's GEMV kernel. */
static void try_together(trial *self, uint32_t rows, uint32_t bucket, size_t launches) {
    begin(self, rows, "a layer of %u rows", rows);
    activations before = random_rows(self, rows, HIDDEN, BERTH_FLOAT32);
    activations hidden = copy_rows(self, before, rows);
    op steps[STEPS];
    make_layer(self, steps, hidden, rows);
    for (size_t i = 0; i < STEPS; i++)
        run_on_card(self, &steps[i], 1, (setting){.bucket = rows});
    activations last = steps[STEPS - 1].linear.outputs[0], expected = copy_rows(self, last, rows);
    expect(self, isfinite(expected.data[0]), "the layer gives %g", expected.data[0]);
    for (size_t round = 0; round < (self->large ? 50 : 2); round++) {
        memset(steps[1].route.choices, 0, rows * PER_TOKEN * sizeof(expert_choice));
        memcpy(hidden.data, before.data, rows * hidden.stride * sizeof(float));
        run_on_card(self, steps, STEPS, (setting){.bucket = bucket});
        expect(self, self->launches == (self->queue.vendor == GPU_AMD ? GEMM_LAUNCHES : launches),
               "it takes %zu launches", self->launches);
        expect_same(self, last, expected, rows, WIDTH, "as one segment");
    }
}

static void expect_refusal(trial *self, op step, size_t vocabulary, const char *words) {
    graph_source source = {&(segment){&step, 1}, 1, .vocabulary = vocabulary};
    berth_error error;
    expect(self,
           gpu_check_graph(&source, &error) == BERTH_UNSUPPORTED && strstr(error.message, words),
           "there is no refusal that says \"%s\"", words);
}

static void try_refusals(trial *self) {
    begin(self, 1, "refusals");
    matrix half = {.format.dtype = BERTH_FLOAT16}, plain = {.format = formats[0].format};
    plain.rows = WIDTH;
    matrix coded = {.format = formats[1].format};
    expect_refusal(self, (op){OP_EMBED, .embed.table = half}, 1, "not as float16");
    expect_refusal(self, (op){OP_LINEAR, .linear = {.part_count = 2, .parts = {plain, half}}}, 1,
                   "not as float16");
    expect_refusal(self, (op){OP_EXPERTS, .experts = {.gate = plain, .up = coded, .down = coded}},
                   1, "quantized alike");
    expect_refusal(self, (op){OP_EXPERTS, .experts.slots = 40000}, 1, "40000 expert slots");
    expect_refusal(self, (op){OP_ATTENTION, .attention.cache.dtype = BERTH_FLOAT32}, 1, "kv_dtype");
    expect_refusal(self, (op){OP_ROPE, .rope.cache.head_size = 258}, 1, "head_dim is 258");
    expect_refusal(self, (op){.kind = OP_PERMUTE}, 3000000, "vocab_size is 3000000");
}

/* The loops have no result, but they must keep within their memory and say what they did. */
static void try_loops(trial *self) {
    begin(self, 1, "the loops that find the limits");
    gpu_queue queue = self->queue;
    queue.sm_count = 1;
    uint32_t *sink = zeros(self, sizeof *sink), *words = zeros(self, 160000);
    words[160000 / 4 - 1] = 0x5eed1e55; /* the value that the read loop reports */
    gpu_launch_read_loop(&queue, words, 160000, sink);
    double operations = gpu_launch_matrix_loop(&queue, 2, sink);
    card_wait();
    expect(self, *sink == 0x5eed1e55, "the last word was not read");
    expect(self, operations == 2 * 4194304.0, "two rounds count as %g operations", operations);
}

void try_graphs(trial *self) {
    try_together(self, 1, 2, 11);
    try_together(self, 2, 2, 11);
    try_together(self, 6, 6, 16);
    try_together(self, 40, 40, GEMM_LAUNCHES);
    if (self->large)
        try_together(self, 1000, 1000, GEMM_LAUNCHES);
    try_refusals(self);
    try_loops(self);
}
