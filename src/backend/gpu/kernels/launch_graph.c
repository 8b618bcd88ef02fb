/* Turns the forward pass's operations into kernel launches, for a CUDA graph to capture, and lays
 * out the workspace that they share. */
#include "backend/gpu/kernels/queue.h"

#include "base/error.h"
#include "base/floats.h"

/* What every card's shared memory has room for. */
enum { MOST_SLOTS = 1 << 13, MOST_VOCABULARY = 1 << 19 };

_Static_assert((MOST_SLOTS + 2) * sizeof(uint32_t) <= CDNA_SHARED_BYTES, "the slots' counts fit");
_Static_assert(SAMPLER_COMMON_BYTES + RADIX_BINS_BYTES(SAMPLER_THREADS) +
                       MOST_VOCABULARY / VOCAB_BLOCK * 8 <=
                   CDNA_SHARED_BYTES,
               "the sampler's summaries fit");

static berth_status check_matrices(const matrix *parts, size_t count, bool gated,
                                   berth_error *error) {
    for (const matrix *part = parts; part < parts + count; part++)
        if (!part->format.codes && part->format.dtype != BERTH_BFLOAT16)
            return fail(error, BERTH_UNSUPPORTED,
                        "a GPU serves float weights as bfloat16, and not as %s",
                        dtype_name(part->format.dtype));
    if (gated && parts[0].format.codes != parts[1].format.codes)
        return fail(error, BERTH_UNSUPPORTED,
                    "on a GPU, a gate and its up projection must be quantized alike");
    return BERTH_OK;
}

static berth_status check_cache(const kv_layer *cache, bool is_latent, berth_error *error) {
    if (cache->dtype == BERTH_FLOAT32)
        return fail(error, BERTH_UNSUPPORTED,
                    "kv_dtype is float32, but a GPU keeps keys and values as float16 or bfloat16");
    if (!is_latent && cache->head_size > WIDEST_HEAD)
        return fail(error, BERTH_UNSUPPORTED, "head_dim is %zu, but on a GPU it can be at most %d",
                    cache->head_size, WIDEST_HEAD);
    return BERTH_OK;
}

static berth_status check_op(const op *step, berth_error *error) {
    const experts_op *experts =
        step->kind == OP_DISPATCH ? &step->dispatch.experts : &step->experts;
    switch (step->kind) {
    case OP_EMBED:
        return check_matrices(&step->embed.table, 1, false, error);
    case OP_LINEAR:
        return check_matrices(step->linear.parts, step->linear.part_count,
                              step->linear.epilogue == EPILOGUE_SWIGLU, error);
    case OP_ROPE:
        return check_cache(&step->rope.cache, false, error);
    case OP_ATTENTION:
        return check_cache(&step->attention.cache, step->attention.latent > 0, error);
    case OP_ABSORB:
        return check_matrices(&step->per_head.weights, 1, false, error);
    case OP_RECURRENCE:
        if (step->recurrence.shape.key_size <= WIDEST_RECURRENT_KEY)
            return BERTH_OK;
        return fail(
            error, BERTH_UNSUPPORTED,
            "a recurrent layer's key (in Mamba-2, its state size) has %zu channels, but on a "
            "GPU it can have at most %d",
            step->recurrence.shape.key_size, WIDEST_RECURRENT_KEY);
    case OP_EXPERTS:
    case OP_DISPATCH:
        if (experts->slots > MOST_SLOTS)
            return fail(error, BERTH_UNSUPPORTED,
                        "a layer has %zu expert slots, but one GPU can hold at most %d",
                        experts->slots, MOST_SLOTS);
        if (experts->gate.rows == 0)
            return check_matrices((matrix[]){experts->up, experts->down}, 2, false, error);
        return check_matrices((matrix[]){experts->gate, experts->up, experts->down}, 3, true,
                              error);
    default:
        return BERTH_OK;
    }
}

berth_status gpu_check_graph(const graph_source *source, berth_error *error) {
    if (source->vocabulary > MOST_VOCABULARY)
        return fail(error, BERTH_UNSUPPORTED,
                    "vocab_size is %zu, but on a GPU it can be at most %d", source->vocabulary,
                    MOST_VOCABULARY);
    for (size_t i = 0; i < source->segment_count; i++)
        for (size_t j = 0; j < source->segments[i].count; j++)
            TRY(check_op(&source->segments[i].ops[j], error));
    return BERTH_OK;
}

/* The most that any operation needs, in any bucket. */
typedef struct needs {
    size_t narrow_rows, narrow_values, choices, token_tiles, arrivals;
    size_t tasks[MAX_CACHE_GROUPS], partial_floats, positions;
} needs;

static void raise_to(size_t *most, size_t value) {
    *most = size_max(*most, value);
}

static void add_needs(needs *most, const op *step, size_t rows) {
    if (step->kind == OP_LINEAR || step->kind == OP_EXPERTS) {
        const matrix *first = step->kind == OP_LINEAR ? step->linear.parts : &step->experts.up;
        raise_to(&most->narrow_rows, rows);
        raise_to(&most->narrow_values, rows * round_up(first->columns, K_TILE));
    }
    if (step->kind == OP_EXPERTS) {
        size_t choices = rows * step->experts.per_token;
        raise_to(&most->choices, choices);
        raise_to(&most->arrivals, most_combining_blocks(&step->experts, rows));
        raise_to(&most->token_tiles, most_token_tiles(choices, step->experts.slots, SLIM_TOKENS));
    }
    if (step->kind == OP_RECURRENCE)
        raise_to(&most->arrivals, most_gated_heads(&step->recurrence, rows));
    if (step->kind == OP_ATTENTION) {
        task_rules rules = attention_rules(&step->attention, rows, most->positions);
        size_t partials = (size_t)rules.most_partials * rules.slices;
        raise_to(&most->tasks[step->attention.cache.group], rules.most_tasks);
        raise_to(&most->arrivals, partials);
        raise_to(&most->partial_floats, partials * PARTIAL_FLOATS(rules.width));
    }
}

/* Its own rows are narrowed, and those that arrive are multiplied. */
static void add_dispatch_needs(needs *most, const dispatch_op *job, const graph_source *source) {
    op experts = {.kind = OP_EXPERTS, .experts = job->experts};
    experts.experts.per_token = 1;
    add_needs(most, &experts, size_max(source->max_rows, most_arrivals(job, source)));
}

static graph_workspace lay_out_workspace(const graph_source *source, char *base, size_t *used) {
    needs most = {.arrivals = 1, .positions = source->max_positions};
    for (size_t i = 0; i < source->segment_count; i++)
        for (size_t j = 0; j < source->segments[i].count; j++) {
            const op *step = &source->segments[i].ops[j];
            add_needs(&most, step, source->max_rows);
            if (step->kind == OP_DISPATCH)
                add_dispatch_needs(&most, &step->dispatch, source);
        }
    graph_workspace room = {.most_positions = most.positions};
    for (size_t i = 0; i < MAX_CACHE_GROUPS; i++) {
        room.task_lists[i].count = take(base, used, 1, sizeof(uint32_t));
        room.task_lists[i].tasks = take(base, used, most.tasks[i], sizeof(attention_task));
    }
    room.tickets = take(base, used, 1, sizeof(uint32_t));
    room.arrivals = take(base, used, most.arrivals, sizeof(uint32_t));
    room.partials = take(base, used, most.partial_floats, sizeof(float));
    room.groups.tile_count = take(base, used, 1, sizeof(uint32_t));
    room.groups.tiles = take(base, used, most.token_tiles, sizeof(token_tile));
    room.groups.sorted = take(base, used, most.choices, sizeof(uint32_t));
    room.narrow.factors = take(base, used, most.narrow_rows, sizeof(float));
    room.narrow.data = take(base, used, most.narrow_values, sizeof(uint16_t));
    return room;
}

size_t gpu_graph_workspace_bytes(const graph_source *source) {
    size_t bytes = 0;
    lay_out_workspace(source, NULL, &bytes);
    return bytes;
}

/* Gives each row `threads`, in as many blocks as that takes, or in `most_blocks`. */
static void launch_rows(segment_launcher *self, kernel_number kernel, row_job job, size_t rows,
                        size_t threads, size_t most_blocks) {
    job.blocks = (uint32_t)size_min(divide_up(threads, ROW_THREADS), most_blocks);
    LAUNCH(&self->launches, kernel, job, rows * job.blocks,
           size_min(round_up(threads, WARP), ROW_THREADS), 0);
}

bool launch_op(segment_launcher *self, const op *step, row_count rows, const op *next) {
    row_job job = {.step = *step,
                   .input = batch_of_group(*self->input, op_cache_group(step)),
                   .rows = rows.actual};
    const rope_op *rope = &step->rope;
    switch (step->kind) {
    case OP_EMBED:
        job.table = panels_of(&step->embed.table);
        launch_rows(self, KERNEL_embed, job, rows.most, job.table.columns, SIZE_MAX);
        break;
    case OP_LINEAR:
        return launch_linear(self, &step->linear, rows, next);
    case OP_ROPE: {
        bool has_norm = rope->query_norm.weight || rope->key_norm.weight;
        launch_rows(self, rope->cache.head_size > WIDEST_SLICE ? KERNEL_rope_256 : KERNEL_rope, job,
                    rows.most, (rope->heads + rope->cache.heads) * WARP,
                    has_norm && !rope->norm_per_head ? 1 : SIZE_MAX);
        break;
    }
    case OP_ATTENTION:
        launch_attention(self, &step->attention, rows.most);
        break;
    case OP_ABSORB:
    case OP_EXPAND:
        launch_per_head(self, job, rows.most);
        break;
    case OP_LATENT_ROPE:
        launch_rows(self, KERNEL_latent_rope, job, rows.most, (step->latent_rope.heads + 1) * WARP,
                    SIZE_MAX);
        break;
    case OP_PICK:
        launch_pick(self, job, rows.most);
        break;
    case OP_CONV:
        return launch_conv(self, job, rows.most, next);
    case OP_DISCRETIZE:
        launch_rows(self, KERNEL_discretize, job, rows.most,
                    2 * step->discretize.shape.key_heads * WARP, SIZE_MAX);
        break;
    case OP_RECURRENCE:
        return launch_recurrence(self, job, rows.most, next);
    case OP_GATE:
        launch_rows(self, KERNEL_gate, job, rows.most, step->gate.groups * WARP, SIZE_MAX);
        break;
    case OP_ROUTE:
        LAUNCH(&self->launches, KERNEL_route, job, divide_up(rows.most * WARP, ROW_THREADS),
               size_min(rows.most * WARP, ROW_THREADS), 0);
        break;
    case OP_PERMUTE: /* only the CPU's graph has it */
        break;
    case OP_EXPERTS:
        return launch_experts(self, &step->experts, rows, next);
    case OP_COMBINE:
        launch_rows(self, KERNEL_combine, job, rows.most, divide_up(step->combine.width, 4),
                    SIZE_MAX);
        break;
    case OP_DISPATCH: {
        gpu_all_to_all *ranks = self->launches.queue->all_to_all;
        ranks->run(ranks, self, &step->dispatch, rows);
        break;
    }
    }
    return false;
}

static bool may_change(const op *step, const float *rows) {
    if (step->kind != OP_LINEAR)
        return step->kind != OP_ROUTE;
    for (size_t i = 0; i < step->linear.part_count; i++)
        if (step->linear.outputs[i].data == rows)
            return true;
    return false;
}

void gpu_launch_segment(const gpu_queue *queue, const graph_source *source, size_t segment_index,
                        gpu_bucket bucket, void *workspace) {
    segment_launcher self = {.launches = {.queue = queue},
                             .input = &source->input,
                             .most_logits = bucket.logits,
                             .room = lay_out_workspace(source, workspace, &(size_t){0})};
    const batch_counts *counts = source->input.counts;
    const row_count rows[] = {[ROWS_ALL] = {&counts->rows, bucket.rows},
                              [ROWS_LOGITS] = {&counts->logits, bucket.logits}};
    const segment *part = &source->segments[segment_index];
    bool is_fused = false;
    for (const op *step = part->ops, *end = step + part->count; step < end; step++) {
        const op *next = step + 1 < end && step[1].rows == step->rows ? step + 1 : NULL;
        is_fused = !is_fused && rows[step->rows].most > 0 &&
                   launch_op(&self, step, rows[step->rows], next);
        if (may_change(step, self.narrowed.input.data))
            self.narrowed.rows = NULL;
    }
}
