/* Dequantizes a K tile of two panels to bfloat16, in registers, as mma's A fragments. */
#ifndef BERTH_BACKEND_GPU_KERNELS_DEQUANTIZE_CUH
#define BERTH_BACKEND_GPU_KERNELS_DEQUANTIZE_CUH

#include "backend/gpu/kernels/lines.cuh"
#include "backend/gpu/kernels/matmul.cuh"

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

#endif
