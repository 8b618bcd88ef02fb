/* Where each weight, key and value lies. The weights follow the fragments of NVIDIA's mma
 * m16n8k16, which warp.h describes. */
#ifndef BERTH_BACKEND_GPU_KERNELS_LAYOUT_CUH
#define BERTH_BACKEND_GPU_KERNELS_LAYOUT_CUH

#include "backend/gpu/kernels/common.cuh"

/* Of a row's K tile, the lane in place p holds eight pairs: inputs 8 * i + 2 * p and the next. A
 * word has the first inputs of its pairs in its low half, from the bottom up, and the second in its
 * high half, so a shift and a mask give one pair. A lane's words lie together, up to 16 bytes. */
enum { K_TILE_PAIRS = K_TILE / 2 / QUAD };

/* Where a weight's code lies, in bits from the start of its panel. */
DEVICE size_t code_place(weight_codes codes, uint32_t row, uint32_t column) {
    uint32_t bits = CODE_BITS(codes), pairs_in_word = 16 / bits;
    uint32_t lane = row % PANEL_ROWS * QUAD + column % 8 / 2, pair = column % K_TILE / 8;
    uint32_t together = least(K_TILE_PAIRS / pairs_in_word, 4U), word = pair / pairs_in_word;
    uint32_t index = (word / together * WARP + lane) * together + word % together;
    return ((size_t)(column / K_TILE) * K_TILE_BYTES(codes) + index * 4) * 8 + column % 2 * 16 +
           pair % pairs_in_word * bits;
}

DEVICE char *panel_of(const panels &weights, uint32_t row) {
    return weights.data + (size_t)(row / PANEL_ROWS) * weights.bytes;
}

/* A column's quantization group, by a multiplication in place of a division. Past the row's end,
 * the last. */
DEVICE uint32_t group_of(const panels &weights, uint32_t column) {
    uint64_t product = (uint64_t)(column / NVFP4_GROUP * 2) * weights.group_inverse;
    return least((uint32_t)(product >> 32), weights.groups - 1);
}

/* The index of a scale or a zero point, among its panel's. */
DEVICE uint32_t group_index(uint32_t row, uint32_t group) {
    return group * PANEL_ROWS + row % PANEL_ROWS;
}

/* Elements of aligned arrays, as they are stored. */
DEVICE uint32_t load_bits(const void *array, berth_dtype dtype, size_t index) {
    return dtype == BERTH_FLOAT32 ? ((const uint32_t *)array)[index]
                                  : ((const uint16_t *)array)[index];
}

DEVICE void store_bits(void *array, berth_dtype dtype, size_t index, uint32_t bits) {
    if (dtype == BERTH_FLOAT32)
        ((uint32_t *)array)[index] = bits;
    else
        ((uint16_t *)array)[index] = (uint16_t)bits;
}

DEVICE float widened(uint32_t bits, berth_dtype dtype) {
    float half = from_half((uint16_t)bits);
    return dtype == BERTH_FLOAT16 ? half
                                  : float_from_bits(bits << (dtype == BERTH_FLOAT32 ? 0 : 16));
}

DEVICE uint32_t narrowed(float value, berth_dtype dtype) {
    return dtype == BERTH_FLOAT32    ? float_bits(value)
           : dtype == BERTH_BFLOAT16 ? bfloat16_narrow(value)
                                     : float16_narrow(value);
}

DEVICE int usual_zero(weight_codes codes) {
    return codes == CODES_UINT4 ? 8 : 0;
}

DEVICE int zero_at(const panels &weights, const char *panel, uint32_t index) {
    return weights.zeros_offset ? ((const int8_t *)panel)[weights.zeros_offset + index]
                                : usual_zero(weights.codes);
}

DEVICE float load_scale(const void *array, berth_dtype dtype, size_t index) {
    return dtype_is_float(dtype) ? widened(load_bits(array, dtype, index), dtype)
                                 : byte_scale_widen(dtype, ((const uint8_t *)array)[index]);
}

DEVICE float &row_scale_in(const panels &weights, const char *panel, uint32_t row) {
    return ((float *)(panel + weights.row_scales_offset))[row % PANEL_ROWS];
}

/* With any row scale. */
DEVICE float scale_at(const panels &weights, uint32_t row, uint32_t column) {
    const char *panel = panel_of(weights, row);
    float scale = load_scale(panel + weights.scales_offset, weights.dtype,
                             group_index(row, group_of(weights, column)));
    return weights.row_scales_offset ? with_row_scale(scale, row_scale_in(weights, panel, row))
                                     : scale;
}

DEVICE float weight_at(const panels &weights, uint32_t row, uint32_t column) {
    const char *panel = panel_of(weights, row);
    size_t place = code_place(weights.codes, row, column);
    uint32_t code = ((const uint32_t *)panel)[place / 32] >> place % 32;
    if (!weights.codes)
        return bfloat16_widen((uint16_t)code);
    float scale = scale_at(weights, row, column);
    if (weights.codes == CODES_FP8)
        return float_from_bits((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120F * scale;
    if (CODES_ARE_FP4(weights.codes))
        return e2m1_widen(code) * scale;
    int zero = zero_at(weights, panel, group_index(row, group_of(weights, column)));
    return (float)((weights.codes == CODES_INT8 ? (int8_t)code : (int)(code & 15)) - zero) * scale;
}

/* In a head's page, the keys are [position][dimension]. These two functions count 16-bit elements.
 */
DEVICE uint32_t key_index(uint32_t padded, uint32_t offset, uint32_t dimension) {
    return offset * padded + dimension;
}

/* Attention sums the values along the positions, so 16 bytes of them are eight positions of one
 * dimension: [value slice][half of the page][dimension][position]. */
DEVICE uint32_t value_index(uint32_t padded, uint32_t offset, uint32_t dimension) {
    uint32_t half = dimension / WIDEST_SLICE * 2 + offset / 8;
    return PAGE_TOKENS * padded + (half * SLICE_WIDTH(padded) + dimension % WIDEST_SLICE) * 8 +
           offset % 8;
}

DEVICE char *latent_line(const kv_layer &cache, uint32_t page, uint32_t offset) {
    return cache.data + page * cache.page_bytes + offset * LATENT_LINE(cache.head_size) * 2;
}

DEVICE char *head_page(const kv_layer &cache, uint32_t padded, uint32_t page, uint32_t head) {
    return cache.data + page * cache.page_bytes + head * HEAD_PAGE_BYTES(padded);
}

#endif
