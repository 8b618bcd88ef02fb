/* The CPU's one packed layout, for weights and the paged KV cache alike.
 *
 * A panel, as in BLIS, holds 16 outputs (N) side by side and runs along the inputs (K). A SIMD lane
 * is then one output, and accumulates in K order with no horizontal sum: the same layout serves
 * decode and prefill, and gives the same bits at any vector width. In bfloat16 a lane holds two
 * consecutive inputs (the VNNI layout), which a shift and a mask widen. */
#ifndef BERTH_BACKEND_CPU_PANEL_H
#define BERTH_BACKEND_CPU_PANEL_H

#include "backend/minifloats.h"
#include "base/sizes.h"

enum {
    PANEL = 16,
    K_TILE = 16,              /* the inputs that a kernel's main loop takes at a time */
    BLOCK = GROUP_MULTIPLE,   /* a quantization block; columns are padded to a multiple */
    OUT_TILE = WIDTH_MULTIPLE /* four panels, a thread's least work; rows are padded likewise */
};

static inline size_t panel_index(berth_dtype dtype, size_t output, size_t input) {
    return dtype == BERTH_BFLOAT16 ? input / 2 * 2 * PANEL + output * 2 + input % 2
                                   : input * PANEL + output;
}

static inline size_t k_tile_bytes(berth_dtype dtype) {
    return (size_t)K_TILE * PANEL * dtype_size(dtype);
}

/* A quantized panel is a run of quantization groups. A group is a header (its 16 scales, then its
 * 16 zero points if it has any), then its codes in blocks of 32 inputs. Integer codes are stored
 * unsigned, with four consecutive inputs in a lane, as VNNI takes them; at 4 bits the next four are
 * in the same bytes' high nibbles. A zero point is stored as an int16_t distance from the middle
 * code. All padding is zero bytes.
 *
 * FP4 codes lie as 4-bit integers do. An NVFP4 header has the scales of both halves of its block,
 * and the panel ends with its rows' scales. */
static inline size_t block_bytes(weight_codes codes) {
    return (size_t)BLOCK * PANEL / (CODES_ARE_NIBBLES(codes) ? 2 : 1);
}

/* Against FP8 weights, the products of up to this many blocks of a group are summed, and the sum is
 * added to the output times the group's scale. */
enum { FP8_RUN_BLOCKS = 4 };

/* Doubled, FP4's values are integers too, from -12 to 12. */
static inline bool codes_are_integers(weight_codes codes) {
    return codes == CODES_INT8 || CODES_ARE_NIBBLES(codes);
}

static inline bool is_bfloat16(weight_format format) {
    return !format.codes && format.dtype == BERTH_BFLOAT16;
}

static inline int middle_code(weight_codes codes) {
    return codes == CODES_UINT4 ? 8 : CODES_ARE_FP4(codes) ? 12 : 128;
}

static inline size_t scales_bytes(weight_format format) {
    return PANEL * (format.codes == CODES_MXFP4   ? 1
                    : format.codes == CODES_NVFP4 ? 2
                                                  : dtype_size(format.dtype));
}

static inline size_t row_scales_bytes(weight_codes codes) {
    return codes == CODES_NVFP4 ? PANEL * sizeof(float) : 0;
}

static inline size_t header_bytes(weight_format format) {
    return scales_bytes(format) + (format.has_zeros ? PANEL * sizeof(int16_t) : 0);
}

static inline size_t group_blocks(const matrix *weights) {
    return divide_up(weights->format.group ? weights->format.group : weights->columns, BLOCK);
}

static inline size_t group_bytes(const matrix *weights) {
    return header_bytes(weights->format) +
           group_blocks(weights) * block_bytes(weights->format.codes);
}

/* The byte of a block that holds a code. */
static inline size_t code_index(weight_codes codes, size_t output, size_t input) {
    if (codes == CODES_FP8)
        return input * PANEL + output;
    return input / (CODES_ARE_NIBBLES(codes) ? 8 : 4) * 4 * PANEL + output * 4 + input % 4;
}

static inline size_t panel_bytes(const matrix *weights) {
    size_t blocks = divide_up(weights->columns, BLOCK);
    if (!weights->format.codes)
        return size_multiply(blocks, (size_t)BLOCK * PANEL * dtype_size(weights->format.dtype));
    size_t groups = divide_up(blocks, group_blocks(weights));
    return size_add(groups * header_bytes(weights->format) +
                        row_scales_bytes(weights->format.codes),
                    size_multiply(blocks, block_bytes(weights->format.codes)));
}

static inline size_t packed_matrix_bytes(size_t rows, size_t columns, weight_format format) {
    return size_multiply(round_up(rows, OUT_TILE) / PANEL,
                         panel_bytes(&(matrix){.columns = columns, .format = format}));
}

/* The KV cache. A head's keys in one page are a panel whose outputs are the page's positions. Its
 * values follow: for every 16 dimensions, a panel whose inputs are the positions. So both of
 * attention's matmuls run on the weights' microkernel. */
static inline size_t keys_bytes(size_t head_size, berth_dtype dtype) {
    return divide_up(head_size, K_TILE) * k_tile_bytes(dtype);
}

static inline size_t packed_kv_bytes(size_t heads, size_t head_size, berth_dtype dtype) {
    return heads * 2 * keys_bytes(head_size, dtype);
}

static inline char *cached_keys(const kv_layer *cache, size_t page, size_t head) {
    return cache->data + page * cache->page_bytes +
           head * 2 * keys_bytes(cache->head_size, cache->dtype);
}

static inline char *cached_values(const kv_layer *cache, size_t page, size_t head) {
    return cached_keys(cache, page, head) + keys_bytes(cache->head_size, cache->dtype);
}

static inline char *latent_line(const kv_layer *cache, size_t page, size_t offset) {
    return cache->data + page * cache->page_bytes +
           offset * LATENT_LINE(cache->head_size) * dtype_size(cache->dtype);
}

static inline size_t key_index(berth_dtype dtype, size_t offset, size_t dimension) {
    return panel_index(dtype, offset, dimension);
}

static inline size_t value_index(berth_dtype dtype, size_t offset, size_t dimension) {
    return dimension / PANEL * PANEL * PAGE_TOKENS + panel_index(dtype, dimension % PANEL, offset);
}

#endif
