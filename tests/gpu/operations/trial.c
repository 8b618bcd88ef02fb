#include "trial.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"

void end_case(trial *self) {
    while (self->block_count > 0)
        card_free(self->blocks[--self->block_count]);
    self->workspace_bytes = 0;
}

void begin(trial *self, size_t rows, const char *name, ...) {
    end_case(self);
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(self->name, sizeof self->name, name, arguments);
    va_end(arguments);
    for (const char *letter = self->name; *letter; letter++)
        self->draws = random_at(letter == self->name ? 0 : self->draws, (uint64_t)*letter);
    self->input = (batch){.counts = zeros(self, sizeof(batch_counts)),
                          .tokens = zeros(self, rows * sizeof(int32_t)),
                          .positions = zeros(self, rows * sizeof(uint32_t)),
                          .slot_mapping = zeros(self, rows * sizeof(uint32_t)),
                          .spans = zeros(self, rows * sizeof(span))};
    self->input.counts->rows = (uint32_t)rows;
}

bool expect(trial *self, bool holds, const char *what, ...) {
    self->checks++;
    if (holds)
        return true;
    self->failures++;
    va_list arguments;
    va_start(arguments, what);
    printf("FAILED %s: ", self->name);
    vprintf(what, arguments);
    printf("\n");
    va_end(arguments);
    return false;
}

size_t pick(trial *self, size_t least, size_t most) {
    return least + random_at(1, self->draws++) % size_max(most - least + 1, 1);
}

float random_value(trial *self, berth_dtype dtype) {
    float rounded = 0;
    float_store(&rounded, dtype, 0, (float)(2 * random_fraction(random_at(1, self->draws++)) - 1));
    return float_load(&rounded, dtype, 0);
}

uint32_t *random_order(trial *self, size_t count) {
    uint32_t *order = zeros(self, count * sizeof *order);
    for (size_t i = 0; i < count; i++) {
        size_t other = pick(self, 0, i);
        order[i] = order[other];
        order[other] = (uint32_t)i;
    }
    return order;
}

void *zeros(trial *self, size_t bytes) {
    if (!expect(self, self->block_count < MOST_BLOCKS, "the case has too many blocks of memory"))
        exit(1);
    self->checks--;
    return memset(self->blocks[self->block_count++] = card_allocate(size_max(bytes, 1)), 0, bytes);
}

void *copy_of(trial *self, const void *data, size_t bytes) {
    return memcpy(zeros(self, bytes), data, bytes);
}

activations blank_rows(trial *self, size_t rows, size_t width) {
    size_t stride = round_up(width, WIDTH_MULTIPLE), bytes = rows * stride * sizeof(float);
    return (activations){memset(zeros(self, bytes), 0xff, bytes), stride};
}

activations random_rows(trial *self, size_t rows, size_t width, berth_dtype dtype) {
    activations made = blank_rows(self, rows, width);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < width; i++)
            from_row(made, row).data[i] = random_value(self, dtype);
    return made;
}

activations copy_rows(trial *self, activations from, size_t rows) {
    return (activations){copy_of(self, from.data, rows * from.stride * sizeof(float)), from.stride};
}

void widen_outputs(activations rows, size_t count) {
    for (size_t row = 0; row < count; row++)
        for (size_t i = rows.stride; i-- > 0;) {
            uint16_t bits;
            memcpy(&bits, (char *)from_row(rows, row).data + i * sizeof bits, sizeof bits);
            from_row(rows, row).data[i] =
                float_from_bits(bits == UINT16_MAX ? UINT32_MAX : (uint32_t)bits << 16);
        }
}

void narrow_outputs(activations rows, size_t count) {
    for (size_t row = 0; row < count; row++)
        for (size_t i = 0; i < rows.stride; i++) {
            uint16_t bits = (uint16_t)(float_bits(from_row(rows, row).data[i]) >> 16);
            memcpy((char *)from_row(rows, row).data + i * sizeof bits, &bits, sizeof bits);
        }
}

double root_mean_square(const float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares / (double)count);
}

/* A bound of 0 asks for the same bits. Where nothing was to be written, both are NaN. */
static bool agree(trial *self, activations found, activations expected, size_t row, size_t i,
                  double bound, const char *what) {
    float ours = from_row(found, row).data[i], theirs = from_row(expected, row).data[i];
    return float_bits(ours) == float_bits(theirs) ||
           (bound > 0 && fabs((double)ours - theirs) <= bound) ||
           expect(self, false, "%s: row %zu has %.9g at %zu, and not %.9g", what, row, ours, i,
                  theirs);
}

void expect_within(trial *self, activations found, activations expected, activations bounds,
                   size_t rows, size_t width, const char *what) {
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < width; i++)
            if (!agree(self, found, expected, row, i, from_row(bounds, row).data[i], what))
                return;
    self->checks++;
}

void expect_close(trial *self, activations found, activations expected, size_t rows, size_t width,
                  double tolerance, const char *what) {
    for (size_t row = 0; row < rows; row++) {
        const float *theirs = from_row(expected, row).data;
        double usual = root_mean_square(theirs, width);
        for (size_t i = 0; i < width; i++)
            if (!agree(self, found, expected, row, i, tolerance * (usual + fabsf(theirs[i])), what))
                return;
    }
    self->checks++;
}

void expect_same(trial *self, activations found, activations expected, size_t rows, size_t width,
                 const char *what) {
    expect_close(self, found, expected, rows, width, 0, what);
}

static graph_source source_of(const trial *self, const segment *only, size_t rows) {
    return (graph_source){.segments = only,
                          .segment_count = 1,
                          .input = self->input,
                          .max_rows = rows,
                          .max_logits_rows = rows,
                          .max_positions = MOST_POSITIONS};
}

void run_on_cpu(trial *self, const op *ops, size_t count) {
    batch_counts counts = *self->input.counts;
    segment only = {ops, count};
    graph_source source = source_of(self, &only, counts.rows);
    forward_graph *captured = NULL;
    berth_error error;
    if (!expect(self,
                self->cpu.capture(&self->cpu, &source, self->threads, &captured, &error) ==
                    BERTH_OK,
                "%s", error.message))
        return;
    self->cpu.replay(captured, 0, counts);
    self->cpu.discard(captured);
}

/* A graph's workspace is kept from one step to the next, so what a launch leaves there is tested.
 */
void run_on_card(trial *self, const op *ops, size_t count, setting how) {
    segment only = {ops, count};
    graph_source source = source_of(self, &only, how.bucket);
    berth_error error;
    if (!expect(self, gpu_check_graph(&source, &error) == BERTH_OK, "%s", error.message))
        return;
    size_t bytes = gpu_graph_workspace_bytes(&source);
    if (bytes != self->workspace_bytes)
        self->workspace = zeros(self, self->workspace_bytes = bytes);
    gpu_queue queue = self->queue;
    queue.sm_count = how.sm_count ? how.sm_count : queue.sm_count;
    queue.shared_bytes = how.shared_bytes ? how.shared_bytes : queue.shared_bytes;
    card_begin_graph();
    gpu_launch_segment(&queue, &source, 0,
                       (gpu_bucket){how.bucket, how.logits ? how.logits : how.bucket},
                       self->workspace);
    self->launches = card_run_graph();
}
