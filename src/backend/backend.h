/* What a device provides: memory at fixed addresses, a weight layout, and plans.
 *
 * Addresses in a region belong to the device. Code outside the back end computes with them, and
 * reaches their bytes only through the calls here, or by the exchange between ranks. */
#ifndef BERTH_BACKEND_BACKEND_H
#define BERTH_BACKEND_BACKEND_H

#include "backend/op.h"
#include "base/pool.h"

/* An address range that is reserved once. Its memory comes and goes. */
typedef struct region {
    const char *name; /* for messages */
    char *base;
    size_t bytes;
    bool held;
} region;

/* Matrices are packed and unpacked in pieces that start at a multiple of this many rows. */
enum { PIECE_ROWS = 16 };

typedef enum stored_part {
    PART_CODES,  /* a byte each: E4M3 bits, an int8_t, or 0 to 15 */
    PART_SCALES, /* in the format's dtype */
    PART_ZEROS   /* a byte each: an int8_t for CODES_INT8, a uint8_t for CODES_UINT4 */
} stored_part;

/* A rectangle of one part of a quantized matrix, and how it lies in the host's memory. For scales
 * and zeros, a column is a group. Strides count elements; one of 0 repeats a value. */
typedef struct patch {
    stored_part part;
    size_t first_row, rows;
    size_t first_column, columns; /* codes start at a multiple of GROUP_MULTIPLE */
    size_t row_stride, column_stride;
} patch;

/* A run of operations with no exchange between ranks inside it. */
typedef struct segment {
    const op *ops;
    size_t count;
} segment;

/* The arguments of a capture. The plan keeps a copy of the operations. */
typedef struct plan_source {
    const segment *segments;
    size_t segment_count;
    batch input;
    size_t max_rows, max_tray_rows;
} plan_source;

typedef struct plan plan;
typedef struct backend backend;

struct backend {
    const char *kernels;
    const void *kernel_set;

    size_t (*available_bytes)(void);
    berth_status (*reserve)(region *self, berth_error *error);
    /* New memory reads as zeros. A failure leaves the region released. */
    berth_status (*commit)(region *self, berth_error *error);
    void (*release)(region *self);
    void (*unreserve)(region *self);

    void (*upload)(void *address, const void *host, size_t bytes);
    void (*copy)(void *address, const void *from, size_t bytes);
    void (*swap)(void *address, void *other, size_t bytes);
    /* The bytes at `address`, readable by the host until the next replay or write. */
    const void *(*view)(const void *address, size_t bytes);

    /* The format that float weights are quantized to, for CODES_INT8 or CODES_UINT4. */
    weight_format (*quantized_format)(weight_codes codes);
    size_t (*matrix_bytes)(size_t rows, size_t columns, weight_format format);
    size_t (*kv_layer_bytes)(size_t heads, size_t head_size, berth_dtype dtype);
    /* For each of the pool's threads, given the most columns of any matrix. */
    size_t (*workspace_bytes)(size_t columns);

    /* Rounds or quantizes row-major `source` into rows of the matrix at `address`, padding
     * included. False if a value is NaN or infinite in the matrix's format. Threads may pack
     * different rows. */
    bool (*pack)(void *address, const matrix *shape, size_t first_row, size_t rows,
                 const void *source, berth_dtype source_dtype);
    void (*unpack)(const matrix *packed, size_t first_row, size_t rows, void *to,
                   berth_dtype to_dtype);
    /* Stores codes, scales or zeros exactly, in any order. False if one is NaN or infinite. Threads
     * may write different patches. Padding is left alone: it is zero, as in new memory. */
    bool (*write_patch)(void *address, const matrix *shape, const patch *where, const void *source);
    void (*read_patch)(const matrix *packed, const patch *where, void *to);

    berth_status (*capture)(const backend *self, const plan_source *source, pool *threads,
                            plan **captured, berth_error *error);
    /* Allocates nothing, and can't fail. */
    void (*replay)(plan *self, size_t index);
    void (*discard)(plan *self);
};

/* `kernels` names a kernel set, or is NULL for the fastest that the device runs. */
berth_status backend_choose(berth_device device, const char *kernels, backend *chosen,
                            berth_error *error);

#endif
