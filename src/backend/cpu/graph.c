#include "backend/cpu/graph.h"

#include <stdlib.h>

#include "backend/cpu/attention.h"
#include "backend/cpu/latent.h"
#include "backend/cpu/matmul.h"
#include "backend/cpu/recurrent.h"
#include "backend/cpu/route.h"
#include "backend/cpu/rows.h"
#include "backend/cpu/sampler.h"
#include "base/error.h"

struct forward_graph {
    const kernel_set *kernels;
    pool *threads;
    batch input;
    size_t vocabulary;
    op *ops;
    size_t *segment_starts;
    matmul *jobs; /* room for one for each expert slot, or for each head */
    /* Room for grouping a step's choices by slot. */
    uint32_t *slot_ends;
    uint32_t *sorted_choices, *sorted_rows;
};

berth_status cpu_capture(const backend *device, const graph_source *source, pool *threads,
                         forward_graph **captured, berth_error *error) {
    size_t op_count = 0, slots = 1, heads = 1, choices = 1;
    for (size_t i = 0; i < source->segment_count; i++) {
        for (size_t j = 0; j < source->segments[i].count; j++, op_count++) {
            const op *step = &source->segments[i].ops[j];
            if (step->kind == OP_EXPAND)
                heads = size_max(heads, step->per_head.heads);
            if (step->kind == OP_EXPERTS) {
                slots = size_max(slots, step->experts.slots);
                size_t rows =
                    step->rows == ROWS_DISPATCHED ? source->max_dispatch_rows : source->max_rows;
                choices = size_max(choices, step->experts.per_token * rows);
            }
        }
    }
    size_t bytes = 0;
    carve(&bytes, sizeof(forward_graph));
    size_t ops = carve(&bytes, op_count * sizeof(op));
    size_t starts = carve(&bytes, (source->segment_count + 1) * sizeof(size_t));
    size_t jobs = carve(&bytes, size_max(slots, heads) * sizeof(matmul));
    size_t slot_ends = carve(&bytes, (slots + 1) * sizeof(uint32_t));
    size_t sorted = carve(&bytes, 2 * choices * sizeof(uint32_t));
    char *block = calloc(1, bytes);
    if (!block)
        return fail_memory(error, "a graph");
    forward_graph *self = (forward_graph *)block;
    *self = (forward_graph){.kernels = device->kernel_set,
                            .threads = threads,
                            .input = source->input,
                            .vocabulary = source->vocabulary,
                            .ops = (op *)(block + ops),
                            .segment_starts = (size_t *)(block + starts),
                            .jobs = (matmul *)(block + jobs),
                            .slot_ends = (uint32_t *)(block + slot_ends),
                            .sorted_choices = (uint32_t *)(block + sorted),
                            .sorted_rows = (uint32_t *)(block + sorted) + choices};
    for (size_t i = 0; i < source->segment_count; i++) {
        const segment *part = &source->segments[i];
        memcpy(self->ops + self->segment_starts[i], part->ops, part->count * sizeof(op));
        self->segment_starts[i + 1] = self->segment_starts[i] + part->count;
    }
    *captured = self;
    return BERTH_OK;
}

void cpu_discard(forward_graph *self) {
    free(self);
}

static void run_linear(forward_graph *self, const linear_op *job, size_t rows) {
    matmul jobs[COUNT_OF(job->parts)];
    size_t count = job->epilogue == EPILOGUE_SWIGLU ? 1 : job->part_count;
    for (size_t i = 0; i < count; i++)
        jobs[i] = (matmul){.weights = job->parts[i],
                           .up = job->parts[1],
                           .norm = job->norm,
                           .epilogue = job->epilogue,
                           .scale = job->scale,
                           .tokens = rows,
                           .input = job->input,
                           .output = job->outputs[i]};
    run_matmuls(self->threads, self->kernels, jobs, count);
}

static void sort_choices(forward_graph *self, const experts_op *job, size_t rows) {
    uint32_t *ends = self->slot_ends, count = (uint32_t)(rows * job->per_token);
    memset(ends, 0, (job->slots + 1) * sizeof *ends);
    for (uint32_t i = 0; i < count; i++)
        if (job->choices[i].slot != NO_SLOT)
            ends[job->choices[i].slot + 1]++;
    for (size_t slot = 1; slot < job->slots; slot++)
        ends[slot] += ends[slot - 1];
    for (uint32_t i = 0; i < count; i++) {
        if (job->choices[i].slot == NO_SLOT)
            continue;
        uint32_t place = ends[job->choices[i].slot]++;
        self->sorted_choices[place] = i;
        self->sorted_rows[place] = i / (uint32_t)job->per_token;
    }
}

/* An expert is one block, so all that it has lies at the same distance from slot 0's. */
static matrix in_slot(matrix weights, size_t offset) {
    weights.data = (const char *)weights.data + offset;
    if (weights.bias)
        weights.bias += offset / sizeof *weights.bias;
    return weights;
}

/* Runs the gate and up matrices, or the down matrix, of every slot that was chosen. */
static void run_slots(forward_graph *self, const experts_op *job, bool down) {
    size_t count = 0;
    bool gated = job->gate.rows > 0;
    for (size_t slot = 0, start = 0; slot < job->slots; start = self->slot_ends[slot++]) {
        size_t tokens = self->slot_ends[slot] - start, offset = slot * job->block_bytes;
        if (tokens == 0)
            continue;
        activations inner = {row_of(job->inner, NULL, start), job->inner.stride};
        self->jobs[count++] =
            down ? (matmul){.weights = in_slot(job->down, offset),
                            .epilogue = EPILOGUE_STORE,
                            .scale = 1,
                            .tokens = tokens,
                            .input = inner,
                            .output = job->outputs,
                            .output_rows = self->sorted_choices + start}
                 : (matmul){.weights = in_slot(gated ? job->gate : job->up, offset),
                            .up = in_slot(job->up, offset),
                            .norm = job->norm,
                            .epilogue = experts_activation(job),
                            .clamp = job->clamp,
                            .tokens = tokens,
                            .input = job->input,
                            .input_rows = self->sorted_rows + start,
                            .output = inner};
    }
    run_matmuls(self->threads, self->kernels, self->jobs, count);
}

typedef struct shared_op {
    batch input;
    const op *step;
    size_t rows;
    size_t rows_per_task;
} shared_op;

static void run_rows(void *context, size_t index, void *workspace) {
    (void)workspace;
    const shared_op *work = context;
    const op *step = work->step;
    size_t end = size_min((index + 1) * work->rows_per_task, work->rows);
    for (size_t row = index * work->rows_per_task; row < end; row++) {
        if (step->kind == OP_EMBED)
            embed_row(&step->embed, &work->input, row);
        else if (step->kind == OP_ROPE)
            rope_row(&step->rope, &work->input, row);
        else if (step->kind == OP_LATENT_ROPE)
            latent_rope_row(&step->latent_rope, &work->input, row);
        else if (step->kind == OP_DISCRETIZE)
            discretize_row(&step->discretize, row);
        else if (step->kind == OP_GATE)
            gate_row(&step->gate, row);
        else if (step->kind == OP_ROUTE)
            route_row(&step->route, &work->input, row);
        else if (step->kind == OP_PERMUTE)
            permute_row(&step->permute, row);
        else
            combine_row(&step->combine, row);
    }
}

static void run_op(forward_graph *self, const op *step, size_t rows) {
    shared_op work = {batch_of_group(self->input, op_cache_group(step)), step, .rows = rows};
    if (step->kind == OP_LINEAR) {
        run_linear(self, &step->linear, rows);
    } else if (step->kind == OP_EXPERTS) {
        sort_choices(self, &step->experts, rows);
        run_slots(self, &step->experts, false);
        run_slots(self, &step->experts, true);
    } else if (step->kind == OP_ATTENTION) {
        run_attention(self->threads, self->kernels, &step->attention, &work.input);
    } else if (step->kind == OP_ABSORB) {
        run_absorb(self->threads, self->kernels, &step->per_head, rows);
    } else if (step->kind == OP_EXPAND) {
        run_expand(self->threads, self->kernels, &step->per_head, rows, self->jobs);
    } else if (step->kind == OP_PICK) {
        run_pick(self->threads, self->kernels, &step->pick, &work.input);
    } else if (step->kind == OP_CONV) {
        run_conv(self->threads, self->kernels, &step->conv, &work.input);
    } else if (step->kind == OP_RECURRENCE) {
        run_recurrence(self->threads, self->kernels, &step->recurrence, &work.input);
    } else {
        /* Neighbouring rows write the same cache lines of a KV page, so they stay together. */
        work.rows_per_task = size_min(divide_up(rows, pool_threads(self->threads)), PAGE_TOKENS);
        pool_for(self->threads, divide_up(rows, work.rows_per_task), run_rows, &work);
    }
}

void cpu_replay(forward_graph *self, size_t index, batch_counts counts) {
    for (size_t i = self->segment_starts[index]; i < self->segment_starts[index + 1]; i++) {
        const op *step = &self->ops[i];
        size_t rows = step->rows == ROWS_ALL      ? counts.rows
                      : step->rows == ROWS_LOGITS ? counts.logits
                                                  : counts.dispatched;
        if (rows > 0)
            run_op(self, step, rows);
    }
}

void cpu_sample(forward_graph *self, const sampling_job *jobs, size_t count,
                const batch_counts *next) {
    (void)next;
    sampler_run(self->threads, jobs, count, self->vocabulary);
}
