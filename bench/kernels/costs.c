/* The two terms of the roofline model. Activations count in the format that a kernel has them in,
 * and as if they came from memory, though a cache may hold them. */
#include <stdlib.h>
#include <string.h>

#include "backend/gpu/kernels/jobs.h"
#include "base/error.h"
#include "bench/kernels/kernels.h"

enum { FLOAT = sizeof(float), HALF = sizeof(uint16_t) };

static bool is_named(const gpu_launch *launch, const char *start) {
    return strncmp(gpu_kernel_name(launch->kernel) + strlen("kernel_"), start, strlen(start)) == 0;
}

static berth_status count_experts(const worker *rank, const experts_op *job, size_t count,
                                  size_t *experts, berth_error *error) {
    expert_choice *choices = malloc(count * sizeof *choices);
    if (!choices)
        return fail_memory(error, "a step's routing");
    rank->device.view(&rank->device, job->choices, count * sizeof *choices, choices);
    for (size_t slot = 0; slot < job->slots; slot++) {
        size_t first = 0;
        while (first < count && choices[first].slot != slot)
            first++;
        *experts += first < count;
    }
    free(choices);
    return BERTH_OK;
}

/* The GEMV kernel reads floats. The GEMM kernels read BF16, and write an expert's inner row as
 * BF16. An expert's output always is. */
static cost matmul_cost(const matmul_job *job, bool is_gemv, size_t rows, size_t experts) {
    size_t tokens = rows * job->per_token, weights = 0, outputs = 0;
    for (const panels *part = job->parts; part < job->parts + COUNT_OF(job->parts); part++) {
        weights += divide_up(part->rows, PANEL_ROWS) * part->bytes;
        outputs += part->rows;
    }
    size_t columns = job->parts[0].columns, written = outputs * FLOAT;
    if (job->epilogue == EPILOGUE_SWIGLU || job->epilogue == EPILOGUE_CLAMPED)
        written = outputs / 2 * (job->choices && !is_gemv ? HALF : FLOAT);
    if (job->choices &&
        (job->epilogue == EPILOGUE_RELU2 ? !is_gemv : job->epilogue == EPILOGUE_STORE))
        written = outputs * HALF;
    if (job->epilogue == EPILOGUE_ADD)
        written *= 2;
    size_t read = tokens / job->tokens_per_row * columns * (is_gemv ? FLOAT : HALF);
    return (cost){.bytes = weights * size_max(experts, 1) + read + tokens * written,
                  .flops = 2 * tokens * outputs * columns,
                  .experts = experts};
}

static size_t read_count(const worker *rank, const uint32_t *address) {
    uint32_t count = 0;
    rank->device.view(&rank->device, address, sizeof count, &count);
    return count;
}

static size_t matmul_tasks(const worker *rank, const gpu_launch *launch, size_t rows) {
    const matmul_job *job = launch->argument;
    bool is_wide = is_named(launch, "wide");
    if (is_named(launch, "gemv"))
        return job->blocks * divide_up(rows * job->per_token, job->most_tokens);
    return job->blocks * (job->choices ? read_count(rank, job->groups.tile_count)
                                       : divide_up(rows, is_wide ? WIDE_TOKENS : SLIM_TOKENS));
}

/* As the device has listed them. */
static berth_status count_attention_tasks(const worker *rank, const attention_job *job, cost *found,
                                          berth_error *error) {
    size_t count = read_count(rank, job->list.count);
    attention_task *tasks = calloc(count + 1, sizeof *tasks);
    if (!tasks)
        return fail_memory(error, "attention's tasks");
    rank->device.view(&rank->device, job->list.tasks, count * sizeof *tasks, tasks);
    found->tasks = count * job->rules.slices;
    for (const attention_task *task = tasks; task < tasks + count; task++) {
        size_t tiles = task->end_tile - task->first_tile;
        found->kv_tiles += tiles * job->rules.slices;
        found->most_kv_tiles = size_max(found->most_kv_tiles, tiles);
    }
    free(tasks);
    return BERTH_OK;
}

static cost attention_cost(const attention_op *job, const batch *host) {
    size_t window = job->window ? job->window : SIZE_MAX, size = job->cache.head_size;
    cost sum = {0};
    for (const span *each = host->spans; each < host->spans + host->counts->spans; each++) {
        size_t positions = size_min(each->first_position, window - 1) + each->rows;
        sum.bytes +=
            2 * size * (positions * job->cache.heads * HALF + each->rows * job->heads * FLOAT);
        for (size_t row = 0; row < each->rows; row++)
            sum.flops += 4 * job->heads * size * size_min(each->first_position + row + 1, window);
    }
    return sum;
}

/* For latent attention or its indexer. A span reads its lines once, unless each row has picks. */
static cost latent_cost(const op *source, bool picks, const batch *host) {
    const attention_op *attention = &source->attention;
    bool indexes = source->kind == OP_PICK;
    size_t size = indexes ? source->pick.cache.head_size : attention->cache.head_size;
    size_t each =
        indexes ? source->pick.heads * size : attention->heads * (size + attention->latent);
    size_t most = !indexes && attention->picks.data ? attention->picks.most : SIZE_MAX;
    cost sum = {0};
    for (const span *rows = host->spans; rows < host->spans + host->counts->spans; rows++) {
        size_t seen = 0, end = rows->first_position + rows->rows;
        for (size_t position = rows->first_position; position < end; position++)
            seen += size_min(position + 1, most);
        sum.bytes +=
            picks ? seen * FLOAT : size_min(seen, end) * size * HALF + rows->rows * each * FLOAT;
        sum.flops += picks ? 0 : 2 * seen * each;
    }
    return sum;
}

static cost per_head_cost(const row_job *job, size_t rows) {
    const per_head_op *step = &job->step.per_head;
    size_t weights = step->heads * step->rows * job->table.bytes / PANEL_ROWS;
    return (cost){.bytes = weights + rows * step->heads * (step->rows + job->table.columns) * FLOAT,
                  .flops = 2 * rows * step->heads * step->rows * job->table.columns};
}

/* Each sequence reads its state and writes it. The arithmetic is not the tensor cores', so it is
 * left out. */
static cost recurrent_cost(const op *source, const batch *host) {
    size_t sequences = 0, state = 0, row = 0;
    for (size_t i = 0; i < host->counts->spans; i++)
        sequences += i == 0 || host->spans[i].first_page != host->spans[i - 1].first_page;
    if (source->kind == OP_CONV) {
        state = (source->conv.taps - 1) * source->conv.channels;
        row = source->conv.channels;
    } else {
        recurrent_shape shape = source->recurrence.shape;
        state = shape.heads * shape.key_size * shape.value_size;
        row = shape.key_heads * shape.key_size + shape.heads * (shape.value_size + 1);
    }
    return (cost){.bytes = 2 * (sequences * state + host->counts->rows * row) * FLOAT};
}

/* For each row; or 0 if this is not an operation that takes rows one by one. */
static size_t row_bytes(const gpu_launch *launch, const op *source) {
    const rope_op *rope = &source->rope;
    const combine_op *combine = &source->combine;
    if (launch->kernel == KERNEL_narrow)
        return ((const narrow_job *)launch->argument)->columns * (size_t)(FLOAT + HALF);
    switch (source->kind) {
    case OP_EMBED: {
        const panels *table = &((const row_job *)launch->argument)->table;
        return table->bytes / PANEL_ROWS + (table->columns + 2 * source->embed.pairs) * FLOAT;
    }
    case OP_DISCRETIZE: {
        recurrent_shape shape = source->discretize.shape;
        return 4 * (shape.key_heads * shape.key_size + shape.heads) * FLOAT;
    }
    case OP_GATE:
        return 3 * source->gate.groups * source->gate.width * FLOAT;
    case OP_ROPE: /* the rotation; queries in and out; keys and values into the cache */
        return rope->cache.head_size *
               (FLOAT + rope->heads * 2 * FLOAT + rope->cache.heads * 2 * (FLOAT + HALF));
    case OP_LATENT_ROPE:
        return source->latent_rope.cache.head_size *
               ((source->latent_rope.heads + 1) * FLOAT + HALF);
    case OP_ROUTE:
        return source->route.router.experts * FLOAT +
               source->route.router.per_token * (sizeof(expert_choice) + HALF);
    case OP_EXPERTS: /* sorting the choices */
        return source->experts.per_token * (sizeof(expert_choice) + sizeof(uint32_t));
    case OP_COMBINE:
        return combine->width *
               (HALF * combine->per_token + (size_t)FLOAT * (combine->shared.data ? 3U : 2U));
    default:
        return 0;
    }
}

berth_status cost_of(const traced_launch *traced, const worker *rank, const batch *host,
                     cost *found, berth_error *error) {
    const gpu_launch *launch = &traced->launch;
    const op *source = traced->source;
    size_t rows = source && source->rows == ROWS_ALL ? host->counts->rows : host->counts->logits;
    *found = (cost){0};
    if (!source) {
        found->bytes = rows * rank->config->model.vocabulary * FLOAT;
    } else if (launch->kernel == KERNEL_tasks) {
        found->bytes = host->counts->spans * sizeof(span);
    } else if (source->kind == OP_CONV || source->kind == OP_RECURRENCE) {
        *found = recurrent_cost(source, host);
    } else if (launch->kernel == KERNEL_per_head) {
        *found = per_head_cost(launch->argument, rows);
    } else if (source->kind == OP_PICK ||
               (source->kind == OP_ATTENTION && source->attention.latent)) {
        *found = latent_cost(source, launch->kernel == KERNEL_pick, host);
    } else if (source->kind == OP_ATTENTION) {
        *found = attention_cost(&source->attention, host);
    } else if (is_named(launch, "gemv") || is_named(launch, "skinny") || is_named(launch, "slim") ||
               is_named(launch, "wide")) {
        size_t experts = 0;
        if (source->kind == OP_EXPERTS)
            TRY(count_experts(rank, &source->experts, rows * source->experts.per_token, &experts,
                              error));
        *found = matmul_cost(launch->argument, is_named(launch, "gemv"), rows, experts);
        found->tasks = matmul_tasks(rank, launch, rows);
    } else if (!(found->bytes = rows * row_bytes(launch, source))) {
        return fail(error, BERTH_UNSUPPORTED, "bench/kernels/costs.c has no cost for %s",
                    gpu_kernel_name(launch->kernel));
    }
    if (traced->fused)
        found->bytes += rows * row_bytes(launch, traced->fused);
    if (source && source->kind == OP_ATTENTION && launch->kernel != KERNEL_tasks)
        TRY(count_attention_tasks(rank, launch->argument, found, error));
    return BERTH_OK;
}
