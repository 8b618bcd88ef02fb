/* What all the matmul kernels share: the RMSNorm prologue, the choice of panels, and the epilogue
 * (bias, residual add or activation). */
#ifndef BERTH_BACKEND_GPU_KERNELS_MATMUL_CUH
#define BERTH_BACKEND_GPU_KERNELS_MATMUL_CUH

#include "backend/gpu/kernels/layout.cuh"

/* ---- Inputs. A warp takes a K slice, and a lane eight of its values ---- */

struct eight_floats {
    four_floats half[2];
};

DEVICE uint32_t lane_column(uint32_t k_slice) {
    return k_slice * K_SLICE + lane_index() * 8;
}

/* Those past the row's end may be anything. */
DEVICE eight_floats load_eight(const float *row, uint32_t k_slice, uint32_t columns) {
    uint32_t column = lane_column(k_slice);
    return *(const eight_floats *)(row + (column < columns ? column : 0));
}

DEVICE eight_floats load_norm(rms_norm norm, uint32_t k_slice, uint32_t columns) {
    return norm.weight ? load_eight(norm.weight, k_slice, columns)
                       : eight_floats{{{{1, 1, 1, 1}}, {{1, 1, 1, 1}}}};
}

/* Multiplies by RMSNorm's weights and rounds to bfloat16. With a norm, also gives the whole K
 * slice's sum of squares. */
DEVICE vec128 narrow_eight(eight_floats values, const eight_floats &weights, rms_norm norm,
                           uint32_t k_slice, uint32_t columns, float &squares) {
    float products[8];
    squares = 0;
    UNROLLED (uint32_t i = 0; i < 8; i++) {
        bool present = lane_column(k_slice) + i < columns;
        float value = present ? values.half[i / 4].value[i % 4] : 0;
        squares = fmaf(value, value, squares);
        products[i] = present ? value * (norm.offset + weights.half[i / 4].value[i % 4]) : 0;
    }
    if (norm.weight)
        squares = lanes_sum(squares);
    vec128 pairs;
    UNROLLED (uint32_t i = 0; i < 4; i++)
        pairs.word[i] = pair_of<BERTH_BFLOAT16>(products[2 * i], products[2 * i + 1]);
    return pairs;
}

/* ---- Weights ---- */

/* A warp's two panels, which are the upper and the lower half of its A. */
struct panel_pair {
    uint32_t part[2];
    const char *data[2];
    uint32_t first_row[2]; /* past the matrix's end, the last panel is read again */
};

/* `block` is one of job.blocks, and has `pairs` pairs. */
DEVICE panel_pair find_pair(const matmul_job &job, uint32_t block, uint32_t pairs, uint32_t index,
                            uint32_t slot) {
    uint32_t part = (block >= job.part_ends[0]) + (block >= job.part_ends[1]);
    index += (block - (part ? job.part_ends[part - 1] : 0)) * pairs;
    bool has_gate = job.epilogue == EPILOGUE_SWIGLU;
    panel_pair found;
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        found.part[half] = has_gate ? half : part;
        const panels &weights = job.parts[found.part[half]];
        uint32_t first = (has_gate ? index : 2 * index + half) * PANEL_ROWS;
        found.data[half] =
            panel_of(weights, least(first, weights.rows - 1)) + slot * job.block_bytes;
        found.first_row[half] = first;
    }
    return found;
}

/* ---- The epilogue ---- */

/* An expert is one block, so its bias lies as far from slot 0's as its matrix does. */
DEVICE const float *bias_in_slot(const matmul_job &job, const panels &weights, uint32_t slot) {
    return (const float *)((const char *)weights.bias + slot * job.block_bytes);
}

/* NVFP4's, for the lane's row of one of its panels; otherwise 1. */
template <weight_codes CODES>
DEVICE float lane_row_scale(const matmul_job &job, const panel_pair &pair, uint32_t half) {
    const panels &weights = job.parts[pair.part[half]];
    return CODES_ARE_FP4(CODES) && weights.row_scales_offset
               ? row_scale_in(weights, pair.data[half], lane_row())
               : 1;
}

/* As with_row_scale, but within an ulp: a true division would need registers for a call. */
DEVICE float row_factor(float row_scale) {
    return row_scale < 0 ? reciprocal(-row_scale) : row_scale;
}

DEVICE float biased(float sum, float factor, float bias) {
    return sum * factor + bias;
}

DEVICE float swiglu(float gate, float up) {
    return gate * reciprocal(1 + power_of_two(gate * -LOG2_E)) * up;
}

DEVICE float clamped_activation(clamped_swiglu rule, float gate, float up) {
    gate = gate > rule.limit ? rule.limit : gate;
    return gate * reciprocal(1 + power_of_two(gate * rule.alpha * -LOG2_E)) *
           (clamp(up, rule.limit) + 1);
}

/* `earlier` is 0 unless the result is added to its output. */
DEVICE float scaled_output(const matmul_job &job, float value, float earlier) {
    return earlier + value * job.scale;
}

#endif
