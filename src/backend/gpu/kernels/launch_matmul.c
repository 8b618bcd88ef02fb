/* Launches matmuls and the experts' grouped GEMM. It chooses among the GEMV kernel, its skinny
 * variant, and two GEMM kernels: slim (tiles of 32 tokens) and wide (128). All four give the same
 * bits. AMD has one kernel, with the slim one's grid. */
#include "backend/gpu/kernels/queue.h"

_Static_assert(GEMV_WARPS *GEMV_WARP_BYTES(GEMV_TOKENS) <= LEAST_SHARED_BYTES &&
                   GEMV_WARPS * SKINNY_WARP_BYTES <= LEAST_SHARED_BYTES,
               "both fit every card");

/* In the order of MATMUL_KERNELS. */
typedef enum matmul_kind { GEMV, SKINNY, SLIM, WIDE } matmul_kind;

static kernel_number kernel_for(weight_codes codes, matmul_kind kind) {
    static const kernel_number gemvs[] = {
        [CODES_NONE] = KERNEL_gemv_bf16, [CODES_FP8] = KERNEL_gemv_fp8,
        [CODES_INT8] = KERNEL_gemv_int8, [CODES_UINT4] = KERNEL_gemv_int4,
        [CODES_MXFP4] = KERNEL_gemv_fp4, [CODES_NVFP4] = KERNEL_gemv_fp4};
    return (kernel_number)(gemvs[codes] + (unsigned)kind);
}

static kernel_number mfma_kernel_for(weight_codes codes) {
    static const kernel_number gemms[] = {
        [CODES_NONE] = KERNEL_mfma_gemm_bf16, [CODES_FP8] = KERNEL_mfma_gemm_fp8,
        [CODES_INT8] = KERNEL_mfma_gemm_int8, [CODES_UINT4] = KERNEL_mfma_gemm_int4,
        [CODES_MXFP4] = KERNEL_mfma_gemm_fp4, [CODES_NVFP4] = KERNEL_mfma_gemm_fp4};
    return gemms[codes];
}

static size_t tokens_in_tile(matmul_kind kind) {
    return kind == WIDE ? WIDE_TOKENS : SLIM_TOKENS;
}

static size_t ring_bytes(weight_codes codes, size_t tokens, size_t room) {
    return TILE_STAGES(codes, tokens, room) * TILE_STAGE_BYTES(codes, tokens);
}

/* The wide kernel takes a tile of few tokens as the slim one does. */
static size_t gemm_bytes(const matmul_job *job, matmul_kind kind) {
    weight_codes codes = job->parts[0].codes;
    size_t room = job->has_ample_room ? AMPLE_SHARED_BYTES : LEAST_SHARED_BYTES;
    size_t slim = ring_bytes(codes, SLIM_TOKENS, LEAST_SHARED_BYTES);
    return kind == SLIM ? slim : size_max(slim, ring_bytes(codes, WIDE_TOKENS, room));
}

static size_t k_slice_warps(size_t columns) {
    return size_min(divide_up(columns, K_SLICE), GEMV_WARPS);
}

static size_t part_blocks(size_t rows, linear_epilogue epilogue, matmul_kind kind) {
    size_t pairs = divide_up(rows, epilogue == EPILOGUE_SWIGLU ? PANEL_ROWS : 2 * PANEL_ROWS);
    return kind <= SKINNY ? pairs : divide_up(pairs, TILE_WARPS);
}

/* The parts have the same codes. `tiles` is how many sets of tokens there may be. */
static grid set_parts(matmul_job *job, const matrix *parts, size_t count, matmul_kind kind,
                      size_t tiles) {
    job->blocks = 0;
    for (size_t i = 0; i < COUNT_OF(job->parts); i++) {
        job->parts[i] = i < count ? panels_of(&parts[i]) : (panels){0};
        if (i < (job->epilogue == EPILOGUE_SWIGLU ? 1 : count))
            job->blocks += (uint32_t)part_blocks(parts[i].rows, job->epilogue, kind);
        job->part_ends[i] = job->blocks;
    }
    size_t blocks = job->blocks * tiles, warps = k_slice_warps(parts[0].columns);
    if (kind == GEMV)
        return (grid){blocks, warps * WARP, warps * GEMV_WARP_BYTES(job->most_tokens)};
    if (kind == SKINNY)
        return (grid){blocks, size_max(warps, SKINNY_RUNS) * WARP, warps * SKINNY_WARP_BYTES};
    return (grid){blocks, TILE_THREADS, gemm_bytes(job, kind)};
}

static void launch_matmul(segment_launcher *self, matmul_job job, const matrix *parts, size_t count,
                          matmul_kind kind, size_t tiles) {
    const gpu_queue *queue = self->launches.queue;
    job.tickets = self->room.tickets;
    job.has_ample_room = queue->shared_bytes >= AMPLE_SHARED_BYTES;
    grid shape = set_parts(&job, parts, count, kind, tiles);
    if (kind == WIDE && queue->is_hopper) /* a persistent grid */
        shape = (grid){size_min(shape.blocks, queue->sm_count), TILE_THREADS, HOPPER_SHARED_BYTES};
    weight_codes codes = parts[0].format.codes;
    if (is_amd(self))
        LAUNCH(&self->launches, mfma_kernel_for(codes), job, shape.blocks, TILE_THREADS,
               MFMA_GEMM_BYTES);
    else
        launch_kernel(&self->launches, kernel_for(codes, kind), shape, &job, sizeof job);
}

/* The router and the experts read the same rows, which are narrowed once. */
narrow_rows launch_narrow(segment_launcher *self, activations input, rms_norm norm, size_t columns,
                          row_count rows) {
    const narrow_job *last = &self->narrowed;
    if (last->rows == rows.actual && last->input.data == input.data &&
        last->input.stride == input.stride && last->columns == columns &&
        last->norm.weight == norm.weight && last->norm.epsilon == norm.epsilon)
        return last->output;
    narrow_rows output = {self->room.narrow.data, round_up(columns, K_TILE),
                          norm.weight ? self->room.narrow.factors : NULL};
    self->narrowed = (narrow_job){rows.actual, input, norm, (uint32_t)columns, output};
    LAUNCH(&self->launches, KERNEL_narrow, self->narrowed, rows.most, k_slice_warps(columns) * WARP,
           divide_up(columns, K_SLICE) * sizeof(float));
    return output;
}

/* Larger tiles read less from L2, but pay only if there are enough of them to fill the GPU. The
 * skinny kernel reads all the weights again for each 32 rows, so past that it is a last resort. */
static matmul_kind linear_kind(const segment_launcher *self, const linear_op *job, size_t rows) {
    if (is_amd(self))
        return SLIM;
    size_t blocks = 0, sm_count = self->launches.queue->sm_count;
    for (size_t i = 0; i < (job->epilogue == EPILOGUE_SWIGLU ? 1 : job->part_count); i++)
        blocks += part_blocks(job->parts[i].rows, job->epilogue, SLIM);
    if (rows <= GEMV_TOKENS)
        return GEMV;
    if (rows <= SLIM_TOKENS)
        return blocks < sm_count ? SKINNY : SLIM;
    if (2 * blocks * divide_up(rows, WIDE_TOKENS) >= sm_count)
        return WIDE;
    return 8 * blocks * divide_up(rows, SLIM_TOKENS) <= sm_count ? SKINNY : SLIM;
}

/* Launches a GEMV whose last block routes the rows, if `job` is the matmul of `next`'s router. */
static bool launch_router(segment_launcher *self, matmul_job matmul, const linear_op *job,
                          const op *next) {
    if (!next || next->kind != OP_ROUTE || next->route.logits.data != job->outputs[0].data)
        return false;
    size_t logits_bytes = (1 + matmul.most_tokens * next->route.router.experts) * sizeof(float);
    bool fits = logits_bytes <= LEAST_SHARED_BYTES;
    for (size_t i = 0; i < job->part_count; i++) {
        fits &= job->parts[i].format.codes == CODES_NONE;
        matmul.outputs[i] = job->outputs[i];
    }
    if (!fits)
        return false;
    matmul.route = next->route;
    matmul.slot_mapping = self->input->slot_mapping;
    matmul.arrivals = self->room.arrivals;
    grid shape = set_parts(&matmul, job->parts, job->part_count, GEMV, 1);
    shape.shared_bytes = size_max(shape.shared_bytes, logits_bytes);
    launch_kernel(&self->launches, KERNEL_gemv_route, shape, &matmul, sizeof matmul);
    return true;
}

bool launch_linear(segment_launcher *self, const linear_op *job, row_count rows, const op *next) {
    matmul_kind kind = linear_kind(self, job, rows.most);
    matmul_job matmul = {.rows = rows.actual,
                         .epilogue = job->epilogue,
                         .scale = job->scale,
                         .per_token = 1,
                         .tokens_per_row = 1,
                         .input = job->input,
                         .norm = job->norm,
                         .most_tokens = (uint32_t)size_min(rows.most, SLIM_TOKENS)};
    if (kind == GEMV && launch_router(self, matmul, job, next))
        return true;
    if (kind != GEMV)
        matmul.narrow = launch_narrow(self, job->input, job->norm, job->parts[0].columns, rows);
    for (size_t first = 0, end; first < job->part_count; first = end) {
        weight_codes codes = job->parts[first].format.codes;
        for (end = first; end < job->part_count && job->parts[end].format.codes == codes; end++)
            matmul.outputs[end - first] = job->outputs[end];
        launch_matmul(self, matmul, job->parts + first, end - first, kind,
                      divide_up(rows.most, tokens_in_tile(kind)));
    }
    return false;
}

size_t most_token_tiles(size_t choices, size_t slots, size_t tile_tokens) {
    size_t used = size_min(choices, slots);
    return used + (choices - used) / tile_tokens;
}

/* GEMV reads an expert's weights once for each choice, so it serves while few choices are of the
 * same expert. */
static size_t most_gemv_rows(const experts_op *job) {
    return size_max(job->slots / (4 * job->per_token), 1);
}

static matmul_kind experts_kind(const segment_launcher *self, const experts_op *job, size_t rows) {
    if (is_amd(self))
        return SLIM;
    if (rows <= most_gemv_rows(job))
        return GEMV;
    return rows * job->per_token > job->slots * SLIM_TOKENS ? WIDE : SLIM;
}

size_t most_combining_blocks(const experts_op *job, size_t rows) {
    return size_min(rows, most_gemv_rows(job)) * part_blocks(job->down.rows, EPILOGUE_STORE, GEMV);
}

static bool combines_these(const op *next, const experts_op *job) {
    return next && next->kind == OP_COMBINE && next->combine.outputs.data == job->outputs.data &&
           next->combine.choices == job->choices && !next->combine.places;
}

static bool launch_expert_matmuls(segment_launcher *self, const experts_op *job, row_count rows,
                                  const op *next, matmul_kind kind, narrow_rows narrow) {
    size_t tiles = rows.most * job->per_token;
    bool gated = job->gate.rows > 0;
    matmul_job up = {.rows = rows.actual,
                     .outputs = {job->inner},
                     .epilogue = experts_activation(job),
                     .clamp = job->clamp,
                     .choices = job->choices,
                     .block_bytes = job->block_bytes,
                     .per_token = (uint32_t)job->per_token,
                     .tokens_per_row = (uint32_t)job->per_token,
                     .input = job->input,
                     .norm = job->norm,
                     .most_tokens = 1,
                     .chosen_last = true,
                     .narrow = narrow,
                     .groups = self->room.groups};
    if (kind != GEMV) {
        group_job group = {.rows = rows.actual,
                           .choices = job->choices,
                           .per_token = up.per_token,
                           .slots = (uint32_t)job->slots,
                           .tile_tokens = (uint32_t)tokens_in_tile(kind),
                           .groups = up.groups};
        LAUNCH(&self->launches, KERNEL_group, group, 1,
               size_min(round_up(size_max(tiles, job->slots), WARP), GROUP_THREADS),
               (job->slots + 2) * sizeof(uint32_t));
        tiles = most_token_tiles(tiles, job->slots, group.tile_tokens);
    }
    launch_matmul(self, up, gated ? (matrix[]){job->gate, job->up} : &job->up, gated ? 2 : 1, kind,
                  tiles);

    matmul_job down = up;
    down.outputs[0] = job->outputs;
    down.epilogue = EPILOGUE_STORE;
    down.scale = 1;
    down.tokens_per_row = 1;
    down.input = job->inner;
    down.norm = (rms_norm){0};
    down.chosen_last = false;
    down.narrow = (narrow_rows){(uint16_t *)job->inner.data, 2 * job->inner.stride, NULL};
    if (kind == GEMV && combines_these(next, job)) {
        down.combines = true;
        down.combine = next->combine;
        down.arrivals = self->room.arrivals;
    }
    launch_matmul(self, down, &job->down, 1, kind, tiles);
    return down.combines;
}

bool launch_experts(segment_launcher *self, const experts_op *job, row_count rows, const op *next) {
    matmul_kind kind = experts_kind(self, job, rows.most);
    narrow_rows narrow = {0};
    if (kind != GEMV)
        narrow = launch_narrow(self, job->input, job->norm, job->up.columns, rows);
    return launch_expert_matmuls(self, job, rows, next, kind, narrow);
}

void launch_narrowed_experts(segment_launcher *self, const experts_op *job, narrow_rows input,
                             row_count rows, size_t usual_rows) {
    matmul_kind kind = experts_kind(self, job, usual_rows);
    launch_expert_matmuls(self, job, rows, NULL, kind == GEMV ? SLIM : kind, input);
}
