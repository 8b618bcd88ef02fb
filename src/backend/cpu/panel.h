/* The CPU's one layout, for weights, keys and values alike.
 *
 * A panel holds 16 outputs side by side and runs along the inner dimension. A vector lane is then
 * one output, and adds its products in order: the same layout serves one token or a thousand, and
 * gives the same bits at any vector width. In bfloat16 a lane holds two consecutive inputs, which a
 * shift and a mask widen. */
#ifndef BERTH_BACKEND_CPU_PANEL_H
#define BERTH_BACKEND_CPU_PANEL_H

#include "backend/op.h"
#include "base/floats.h"
#include "base/sizes.h"

enum {
    PANEL = 16,
    CHUNK = 16,           /* kernels walk the inner dimension this many inputs at a time */
    COLUMN_MULTIPLE = 32, /* a matrix is padded with zeros to this many columns */
    BAND = WIDTH_MULTIPLE /* and to this many rows: four panels, the unit of a thread's work */
};

static inline size_t panel_index(berth_dtype dtype, size_t output, size_t input) {
    return dtype == BERTH_BFLOAT16 ? input / 2 * 2 * PANEL + output * 2 + input % 2
                                   : input * PANEL + output;
}

static inline size_t chunk_bytes(berth_dtype dtype) {
    return (size_t)CHUNK * PANEL * dtype_size(dtype);
}

static inline size_t panel_bytes(const matrix *weights) {
    return round_up(weights->columns, COLUMN_MULTIPLE) * PANEL * dtype_size(weights->dtype);
}

static inline size_t packed_matrix_bytes(size_t rows, size_t columns, berth_dtype dtype) {
    return size_multiply(round_up(rows, BAND),
                         size_multiply(round_up(columns, COLUMN_MULTIPLE), dtype_size(dtype)));
}

static inline float matrix_at(const matrix *weights, size_t row, size_t column) {
    const char *panel = (const char *)weights->data + row / PANEL * panel_bytes(weights);
    return float_load(panel, weights->dtype, panel_index(weights->dtype, row % PANEL, column));
}

/* A head's keys in one page are a panel whose outputs are the page's positions. Its values follow:
 * for every 16 dimensions, a panel whose inputs are the positions. */
static inline size_t keys_bytes(size_t head_size, berth_dtype dtype) {
    return divide_up(head_size, CHUNK) * chunk_bytes(dtype);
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

static inline size_t key_index(berth_dtype dtype, size_t offset, size_t dimension) {
    return panel_index(dtype, offset, dimension);
}

static inline size_t value_index(berth_dtype dtype, size_t offset, size_t dimension) {
    return dimension / PANEL * PANEL * PAGE_TOKENS + panel_index(dtype, dimension % PANEL, offset);
}

#endif
