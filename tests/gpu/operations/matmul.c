/* Linear operations and experts. Inputs and weights are ones that bfloat16 holds exactly, so where
 * nothing is rounded on the way the card must agree with the CPU closely. */
#include <stdio.h>

#include "trial.h"

/* For sums of terms that were each rounded to bfloat16, at six deviations. */
static const double rounded = 0x1p-6;

/* Each takes some of the rows to another kernel, or to another place in the same one. */
static const struct slice {
    uint32_t first, rows;
    setting how;
} slices[] = {{0, 1, {.bucket = 1}},
              {5, 2, {.bucket = 2}},
              {40, 3, {.bucket = 4}},
              {17, 8, {.bucket = 8}},
              {3, 7, {.bucket = 16}},
              {21, 29, {.bucket = 32}},
              {9, 19, {.bucket = 32, .sm_count = 1}},
              {1, 70, {.bucket = 256, .sm_count = 1}},
              {4, 90, {.bucket = 512, .sm_count = 1, .shared_bytes = LEAST_SHARED_BYTES}},
              {2, 45, {.bucket = 64, .sm_count = 9999}},
              {0, 0, {.bucket = 4}},
              {0, 0, {.bucket = 64, .sm_count = 1}}};

enum { ROWS = 150 };

/* Powers of two, so that their products with the inputs are exact too. */
static rms_norm random_norm(trial *self, size_t columns) {
    float *weights = zeros(self, round_up(columns, WIDTH_MULTIPLE) * sizeof *weights);
    float offset = (float)pick(self, 0, 1);
    for (size_t i = 0; i < columns; i++)
        weights[i] = ldexpf(pick(self, 0, 3) ? 1 : -1, (int)pick(self, 0, 2) - 1) - offset;
    return (rms_norm){weights, 1e-2F, offset};
}

static const char *slice_name(const struct slice *part, char name[80]) {
    snprintf(name, 80, "%u rows from %u, in a bucket of %u", part->rows, part->first,
             part->how.bucket);
    return name;
}

typedef struct linear_shape {
    size_t columns, outputs[3];
    linear_epilogue epilogue;
    bool has_norm, has_bias;
} linear_shape;

static size_t output_count(const linear_op *job) {
    return job->epilogue == EPILOGUE_SWIGLU ? 1 : job->part_count;
}

/* Starts at `first`, with its own copy of the outputs, which have a row to spare. */
static op linear_from(trial *self, op step, size_t first, size_t rows) {
    step.linear.input = from_row(step.linear.input, first);
    for (size_t i = 0; i < output_count(&step.linear); i++)
        step.linear.outputs[i] = copy_rows(self, from_row(step.linear.outputs[i], first), rows + 1);
    self->input.counts->rows = (uint32_t)rows;
    return step;
}

static void try_one_linear(trial *self, linear_shape shape, const named_format *kind, size_t rows) {
    begin(self, rows, "linear, %s, %zu by %zu, finish %d", kind->name, shape.outputs[0],
          shape.columns, (int)shape.epilogue);
    op cpu = {.kind = OP_LINEAR,
              .linear = {.input = random_rows(self, rows, shape.columns, BERTH_BFLOAT16),
                         .norm = shape.has_norm ? random_norm(self, shape.columns) : (rms_norm){0},
                         .epilogue = shape.epilogue,
                         .scale = 0.75F}};
    op card = cpu;
    for (size_t i = 0; i < 3 && shape.outputs[i] > 0; i++) {
        /* As with --quantization int4, the later parts of three have a format of their own. */
        weight_format format = shape.outputs[2] > 0 && i > 0 && kind->format.codes == CODES_UINT4
                                   ? formats[1].format
                                   : kind->format;
        twin_matrix twins = random_matrix(self, shape.outputs[i], shape.columns, format, 1, 0);
        if (shape.has_bias)
            twins.cpu.bias = twins.card.bias =
                random_rows(self, 1, shape.outputs[i], BERTH_FLOAT32).data;
        cpu.linear.parts[cpu.linear.part_count++] = twins.cpu;
        card.linear.parts[card.linear.part_count++] = twins.card;
        cpu.linear.outputs[i] = card.linear.outputs[i] =
            random_rows(self, rows + 1, shape.outputs[i], BERTH_FLOAT32);
    }
    cpu = linear_from(self, cpu, 0, rows);
    run_on_cpu(self, &cpu, 1);
    activations bounds[3] = {0};
    for (size_t i = 0; i < output_count(&cpu.linear); i++)
        bounds[i] = linear_bounds(self, &cpu.linear, i, rows);
    /* Each input moves toward zero, by less than rounding to nearest takes back. */
    for (size_t i = 0; !shape.has_norm && i < rows * card.linear.input.stride; i++)
        card.linear.input.data[i] *= 1 - 0x1p-10F;
    op whole = linear_from(self, card, 0, rows);
    run_on_card(self, &whole, 1, (setting){.bucket = (uint32_t)round_up(rows, 256), .sm_count = 1});
    for (size_t i = 0; i < output_count(&cpu.linear); i++)
        expect_within(self, whole.linear.outputs[i], cpu.linear.outputs[i], bounds[i], rows + 1,
                      shape.outputs[i], "against the CPU");

    for (const struct slice *part = slices; part < slices + COUNT_OF(slices); part++) {
        op some = linear_from(self, card, part->first, part->rows);
        run_on_card(self, &some, 1, part->how);
        for (size_t i = 0; i < output_count(&cpu.linear); i++) {
            activations found = some.linear.outputs[i];
            expect_same(self, found, from_row(whole.linear.outputs[i], part->first), part->rows,
                        shape.outputs[i], slice_name(part, (char[80]){0}));
            expect_same(self, from_row(found, part->rows),
                        from_row(card.linear.outputs[i], part->first + part->rows), 1,
                        shape.outputs[i], "the row after the last");
        }
    }
}

void try_linear(trial *self) {
    static const linear_shape small[] = {
        {600, {37}, EPILOGUE_ADD, .has_bias = true},
        {70, {136, 24, 1}, EPILOGUE_STORE, .has_norm = true, .has_bias = true},
        {300, {67, 67}, EPILOGUE_SWIGLU, .has_norm = true, .has_bias = true},
        {4400, {9}, EPILOGUE_STORE, .has_norm = true}, /* more pieces than a block has warps */
        {90, {140}, EPILOGUE_RELU2, .has_norm = true, .has_bias = true},
    };
    static const linear_shape large[] = {{2048, {4096, 512, 512}, EPILOGUE_STORE, .has_norm = true},
                                         {4096, {2048}, EPILOGUE_ADD, .has_bias = false},
                                         {2048, {1536, 1536}, EPILOGUE_SWIGLU, .has_norm = true}};
    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        for (size_t j = 0; j < COUNT_OF(small); j++)
            if (self->large || i == 0 || j == i % 3)
                try_one_linear(self, small[j], &formats[i], ROWS);
        for (size_t j = 0; self->large && i < 4 && j < COUNT_OF(large); j++)
            try_one_linear(self, large[j], &formats[i], 700);
    }
}

typedef struct experts_shape {
    size_t hidden, width, slots, per_token;
    linear_epilogue activation;
} experts_shape;

static op experts_from(trial *self, op step, size_t first, size_t rows) {
    experts_op *job = &step.experts;
    size_t choices = rows * job->per_token + 1;
    job->choices += first * job->per_token;
    job->input = copy_rows(self, from_row(job->input, first), rows + 1);
    job->inner = blank_rows(self, choices, job->down.columns);
    job->outputs = blank_rows(self, choices, job->down.rows);
    step.rows = ROWS_LOGITS;
    *self->input.counts = (batch_counts){.rows = (uint32_t)rows + 1, .logits = (uint32_t)rows};
    return step;
}

/* The first slot has several tiles, the last has no token, and some choices have no slot. */
static expert_choice *random_choices(trial *self, size_t count, size_t slots) {
    expert_choice *choices = zeros(self, count * sizeof *choices);
    for (size_t i = 0; i < count; i++) {
        size_t luck = pick(self, 0, 19);
        choices[i].slot = luck == 0 && i > 0 ? NO_SLOT
                          : luck < 10        ? 0
                          : luck < 14        ? 1
                                             : (uint32_t)pick(self, 2, slots - 2);
    }
    return choices;
}

static void try_some_experts(trial *self, experts_shape shape, const named_format *kind,
                             size_t rows) {
    begin(self, rows, "experts, %s, %zu by %zu, %zu of %zu", kind->name, shape.width, shape.hidden,
          shape.per_token, shape.slots);
    bool is_clamped = shape.activation == EPILOGUE_CLAMPED;
    size_t up_rows = shape.width * (is_clamped ? 2 : 1);
    size_t stride = size_max(slot_stride(self, up_rows, shape.hidden),
                             slot_stride(self, shape.hidden, shape.width));
    twin_matrix parts[3];
    for (size_t i = 0; i < 3; i++)
        parts[i] =
            random_matrix(self, i < 2 ? up_rows : shape.hidden, i < 2 ? shape.hidden : shape.width,
                          kind->format, shape.slots, stride);
    if (shape.activation != EPILOGUE_SWIGLU)
        parts[0] = (twin_matrix){0};
    op card = {.kind = OP_EXPERTS,
               .experts = {.input = random_rows(self, rows + 1, shape.hidden, BERTH_BFLOAT16),
                           .norm = random_norm(self, shape.hidden),
                           .choices = random_choices(self, rows * shape.per_token, shape.slots),
                           .per_token = shape.per_token,
                           .slots = shape.slots,
                           .gate = parts[0].card,
                           .up = parts[1].card,
                           .down = parts[2].card,
                           .block_bytes = stride,
                           .clamp = {is_clamped ? 1.5F : 0, 1.702F}}};
    op cpu = experts_from(self, card, 0, rows), whole = experts_from(self, card, 0, rows);
    cpu.experts.gate = parts[0].cpu;
    cpu.experts.up = parts[1].cpu;
    cpu.experts.down = parts[2].cpu;
    run_on_cpu(self, &cpu, 1);
    run_on_card(
        self, &whole, 1,
        (setting){.bucket = (uint32_t)round_up(rows, 512), .sm_count = self->large ? 0 : 2});
    widen_outputs(whole.experts.outputs, rows * shape.per_token + 1);
    expect_close(self, whole.experts.outputs, cpu.experts.outputs, rows * shape.per_token + 1,
                 shape.hidden, rounded, "against the CPU");

    for (const struct slice *part = slices; part < slices + COUNT_OF(slices); part++) {
        op some = experts_from(self, card, part->first, part->rows);
        size_t choices = part->rows * shape.per_token;
        activations after = copy_rows(self, from_row(some.experts.outputs, choices), 1);
        run_on_card(self, &some, 1, part->how);
        widen_outputs(some.experts.outputs, choices);
        expect_same(self, some.experts.outputs,
                    from_row(whole.experts.outputs, part->first * shape.per_token), choices,
                    shape.hidden, slice_name(part, (char[80]){0}));
        expect_same(self, from_row(some.experts.outputs, choices), after, 1, shape.hidden,
                    "the row after the last");
    }
}

/* Each slot has biases of its own. With zero weights, they alone make an expert's output. */
static void try_expert_biases(trial *self, size_t rows) {
    enum { SIZE = 64, SLOTS = 4 };
    begin(self, rows, "experts with biases, %zu rows", rows);
    size_t matrix_bytes = round_up(slot_stride(self, SIZE, SIZE), 256);
    size_t stride = matrix_bytes + 3 * SIZE * sizeof(float);
    char *blocks = zeros(self, SLOTS * stride);
    for (size_t slot = 0; slot < SLOTS; slot++)
        for (size_t i = 0; i < (size_t)3 * SIZE; i++)
            ((float *)(blocks + slot * stride + matrix_bytes))[i] =
                random_value(self, i / SIZE < 2 ? BERTH_FLOAT32 : BERTH_BFLOAT16);
    experts_op job = {.input = random_rows(self, rows, SIZE, BERTH_BFLOAT16),
                      .choices = random_choices(self, rows, SLOTS + 1),
                      .per_token = 1,
                      .slots = SLOTS,
                      .block_bytes = stride};
    matrix *parts[] = {&job.gate, &job.up, &job.down};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        *parts[i] = (matrix){blocks, SIZE, SIZE, formats[0].format,
                             (float *)(blocks + matrix_bytes) + i * SIZE};
    ((expert_choice *)job.choices)[0].slot = SLOTS - 1;
    for (size_t side = 0; side < 2; side++) {
        job.inner = blank_rows(self, rows, SIZE);
        job.outputs = blank_rows(self, rows, SIZE);
        op step = {OP_EXPERTS, .experts = job};
        if (side) {
            run_on_card(self, &step, 1, (setting){.bucket = (uint32_t)rows});
            widen_outputs(job.outputs, rows);
        } else {
            run_on_cpu(self, &step, 1);
        }
        for (size_t row = 0; row < rows; row++) {
            size_t slot = job.choices[row].slot;
            if (slot != NO_SLOT)
                expect(
                    self,
                    memcmp((const char *)from_row(job.outputs, row).data,
                           (const char *)job.down.bias + slot * stride, SIZE * sizeof(float)) == 0,
                    "on the %s, row %zu lacks slot %zu's bias", side ? "card" : "CPU", row, slot);
        }
        /* The first row of the inner activations is float32 on the CPU, and in NVIDIA's GEMV
         * kernel. */
        const float *gate = job.gate.bias + (SLOTS - 1) * stride / sizeof(float);
        float inner = gate[0] / (1 + expf(-gate[0])) * gate[SIZE];
        bool is_narrow = side && self->queue.vendor == GPU_AMD;
        if (is_narrow)
            widen_outputs(job.inner, 1);
        expect(self,
               rows > 1 ||
                   fabsf(job.inner.data[0] - inner) <= (is_narrow ? 0x1p-8F : 1e-5F) * fabsf(inner),
               "on the %s, the SwiGLU lacks its slot's biases", side ? "card" : "CPU");
    }
}

void try_experts(trial *self) {
    try_expert_biases(self, 1);
    try_expert_biases(self, 20);
    static const experts_shape small[] = {{72, 40, 5, 2, EPILOGUE_SWIGLU},
                                          {48, 270, 4, 1, EPILOGUE_SWIGLU},
                                          {264, 24, 8, 1, EPILOGUE_SWIGLU},
                                          {40, 150, 5, 2, EPILOGUE_RELU2},
                                          {40, 75, 4, 2, EPILOGUE_CLAMPED}};
    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        for (size_t j = 0; j < COUNT_OF(small); j++)
            if (self->large || i == 0 || (i < 4 && j == i % 3) ||
                (formats[i].format.codes == CODES_NVFP4 && small[j].activation == EPILOGUE_CLAMPED))
                try_some_experts(self, small[j], &formats[i], ROWS);
        if (self->large && i < 4)
            try_some_experts(
                self, (experts_shape){2048, 768, 16, 8, i == 1 ? EPILOGUE_RELU2 : EPILOGUE_SWIGLU},
                &formats[i], 300);
    }
}
