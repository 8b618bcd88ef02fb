/* What GEMV and GEMM share, which is all that decides a matmul's bits: the RMSNorm prologue,
 * dequantization to bfloat16 in registers, and the epilogue (bias, residual add or activation). */
#ifndef BERTH_BACKEND_GPU_KERNELS_MATMUL_CUH
#define BERTH_BACKEND_GPU_KERNELS_MATMUL_CUH

#include "backend/gpu/kernels/layout.cuh"
#include "backend/gpu/kernels/lines.cuh"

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

/* A lane's codes for one K tile of both panels. */
template <weight_codes CODES> struct k_tile_codes {
    static constexpr uint32_t WORDS = K_TILE_BYTES(CODES) / WARP / 4;
    static constexpr uint32_t TOGETHER = WORDS < 4 ? WORDS : 4, LOADS = WORDS / TOGETHER;
    struct alignas(TOGETHER * 4) run {
        uint32_t word[TOGETHER];
    } runs[2][LOADS];
};

/* The scales and zero points of a K slice, by panel and by half of a K tile. The lane in place p
 * holds those of K tile p. They are loaded as stored, a scale with the rest of its word, and
 * converted only when needed, so that nothing waits for the load. FP4 has no zero points, and
 * their place takes the scales of the second 16 inputs. */
struct k_slice_scales {
    uint32_t scale[2][2], zero[2][2];
};

template <weight_codes CODES>
DEVICE k_slice_scales load_scales(const matmul_job &job, const panel_pair &pair, uint32_t k_slice) {
    k_slice_scales stored = {};
    if constexpr (CODES != CODES_NONE) {
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            const panels &weights = job.parts[pair.part[half]];
            UNROLLED (uint32_t i = 0; i < 2; i++) {
                uint32_t column = k_slice * K_SLICE + lane_place() * K_TILE + i * GROUP_MULTIPLE;
                uint32_t index = group_index(lane_row(), group_of(weights, column));
                if constexpr (CODES_ARE_FP4(CODES)) {
                    const uint8_t *bytes = (const uint8_t *)pair.data[half] + weights.scales_offset;
                    stored.scale[half][i] = bytes[index];
                    stored.zero[half][i] =
                        bytes[group_index(lane_row(), group_of(weights, column + NVFP4_GROUP))];
                    continue;
                }
                stored.scale[half][i] =
                    ((const uint32_t *)(pair.data[half] + weights.scales_offset))
                        [index >> (weights.dtype == BERTH_FLOAT32 ? 0 : 1)];
                stored.zero[half][i] = (uint32_t)zero_at(weights, pair.data[half], index);
            }
        }
    }
    return stored;
}

/* From a byte in the low bits of each half. E4M3's bits, moved to bfloat16's places, make 2^-120 of
 * its value. */
DEVICE uint32_t e4m3_pair(uint32_t codes) {
    const uint32_t minus_nothing = 0x80008000;
    return pair_fma(mask_and_set(codes << 4, 0x07f007f0, codes << 8 & minus_nothing), 0x7b807b80,
                    minus_nothing);
}

/* The same for E2M1, whose bits make 2^-126 of its value. Its product with a scale is exact. */
DEVICE uint32_t fp4_pair(uint32_t codes, uint32_t scale) {
    const uint32_t minus_nothing = 0x80008000;
    uint32_t values = pair_fma(mask_and_set(codes << 6, 0x01c001c0, codes << 12 & minus_nothing),
                               0x7e807e80, minus_nothing);
    return pair_fma(values, scale, minus_nothing);
}

/* A scale becomes two bfloat16 that add up to it, within 2^-16. A zero point becomes what
 * `weight_pair` adds to a code, and a K tile's two go into the first word. FP4's scales are exact
 * as bfloat16, so a word takes two of them. */
template <weight_codes CODES>
DEVICE k_slice_scales convert_scales(const matmul_job &job, const panel_pair &pair,
                                     k_slice_scales scales) {
    if constexpr (CODES_ARE_FP4(CODES)) {
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            bool is_e4m3 = job.parts[pair.part[half]].dtype == BERTH_FLOAT8_E4M3;
            UNROLLED (uint32_t i = 0; i < 2; i++) {
                uint32_t both = scales.scale[half][i] | scales.zero[half][i] << 16;
                scales.scale[half][i] = is_e4m3 ? e4m3_pair(both) : both << 7;
            }
        }
    } else if constexpr (CODES != CODES_NONE) {
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            UNROLLED (uint32_t &word : scales.scale[half]) {
                berth_dtype dtype = job.parts[pair.part[half]].dtype;
                float scale =
                    widened(word >> (dtype == BERTH_FLOAT32 ? 0 : lane_row() % 2 * 16), dtype);
                float upper = float_from_bits(float_bits(scale) & 0xffff0000);
                word = pair_of<BERTH_BFLOAT16>(upper, scale - upper);
            }
            int bias = CODES == CODES_UINT4 ? 128 : 0;
            uint32_t(&zero)[2] = scales.zero[half];
            zero[0] = pair_of<BERTH_BFLOAT16>((float)(-bias - (int)zero[0]),
                                              (float)(-bias - (int)zero[1]));
        }
    }
    return scales;
}

DEVICE uint32_t twice(uint32_t pair, uint32_t half) {
    return half ? (pair & 0xffff0000) | pair >> 16 : pair << 16 | (pair & 0xffff);
}

/* Dequantizes two weights to (code - zero) * scale, where only the product rounds. Bit tricks take
 * the place of conversions: seven bits under the exponent of 128 make 128 plus those bits. */
template <weight_codes CODES>
DEVICE uint32_t weight_pair(uint32_t codes, uint32_t scale, uint32_t zero) {
    const uint32_t ones = 0x3f803f80, minus_nothing = 0x80008000, with_128 = 0x43004300;
    uint32_t steps;
    if constexpr (CODES == CODES_UINT4) {
        steps = pair_fma(mask_and_set(codes, 0x000f000f, with_128), ones, zero);
    } else if constexpr (CODES == CODES_INT8) {
        /* The sign bit turns the -128 that is added into -256. */
        steps = pair_fma(mask_and_set(codes, 0x007f007f, with_128), ones,
                         mask_and_set(codes, 0x00800080, with_128 | minus_nothing));
        steps = pair_fma(steps, ones, zero);
    } else {
        steps = e4m3_pair(codes);
    }
    return pair_fma(steps, twice(scale, 0), pair_fma(steps, twice(scale, 1), minus_nothing));
}

template <weight_codes CODES>
DEVICE void make_fragments(line_fragments &a, const k_tile_codes<CODES> &codes,
                           const k_slice_scales &scales, uint32_t k_tile) {
    constexpr uint32_t bits = CODE_BITS(CODES), in_word = 16 / bits;
    constexpr uint32_t together = k_tile_codes<CODES>::TOGETHER;
    uint32_t holder = lane_row() * QUAD + k_tile % K_SLICE_TILES;
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        uint32_t scale[2] = {}, zeros = 0;
        if constexpr (CODES != CODES_NONE) {
            scale[0] = shuffle(scales.scale[half][0], holder);
            scale[1] = shuffle(scales.scale[half][1], holder);
        }
        if constexpr (CODES == CODES_INT8 || CODES == CODES_UINT4)
            zeros = shuffle(scales.zero[half][0], holder);
        UNROLLED (uint32_t pair = 0; pair < K_TILE_PAIRS; pair++) {
            uint32_t index = pair / in_word, block = pair / (K_TILE_PAIRS / 2);
            uint32_t word = codes.runs[half][index / together].word[index % together];
            if constexpr (CODES_ARE_FP4(CODES))
                word = fp4_pair(word >> pair % in_word * bits, twice(scale[block], pair / 2 % 2));
            else if constexpr (CODES != CODES_NONE)
                word = weight_pair<CODES>(word >> pair % in_word * bits, scale[block],
                                          twice(zeros, block));
            a[pair / 2][pair % 2 * 2 + half] = word;
        }
    }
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
