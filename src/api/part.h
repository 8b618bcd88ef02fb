/* One call's tensors, which are known before their bytes come, and are written as those arrive: an
 * upload, a trainer's broadcasts, or its shared memory. The engine counts each as an upload.
 *
 * A source's `offset` is its place in a stream of bytes. Whoever fails puts the cause in `outcome`,
 * and part_end tells the engine. */
#ifndef BERTH_API_PART_H
#define BERTH_API_PART_H

#include "engine/engine.h"
#include "executor/staged_transfer.h"

/* It points into itself, so it must not be moved. */
typedef struct update_part {
    berth_engine *engine;
    berth_update call;
    char version[BERTH_VERSION_BYTES]; /* that the call points to */
    berth_error outcome;
    bool ended;      /* the engine knows its outcome */
    uint64_t update; /* 0 until it is part of one */
    int cuts;        /* as in a command */
    double last_post;

    weight_batch tensors;
    size_t next_item; /* whose first_row moves on as its rows are written */
} update_part;

/* The bytes of the stream that are at hand: up to `end`, and from the first that is needed. */
typedef struct stream_window {
    size_t start, end;
    const char *on_host; /* the byte at `start`; or */
    const staged_tensors
        *staged; /* where they are on the ranks; with neither, nothing is written */
} stream_window;

/* The longest run of bytes that must be at hand together. */
size_t largest_piece_bytes(const engine_config *config);

/* Joins the call's update, if that has been started. `refusal` may be NULL. After a failure the
 * engine knows of it. Free the part in any case. */
berth_status part_open(update_part *self, berth_engine *engine, const berth_update *update,
                       const berth_error *refusal);
void part_free(update_part *self);

/* For a call that is refused before it has a part. Gives what its caller is to be told. */
berth_status part_refuse(berth_engine *engine, const berth_update *update, const berth_error *cause,
                         berth_error *error);

/* Checks the tensors, which it borrows, and has them admitted. This may wait for a drain. */
berth_status part_admit(update_part *self, const tensor_source *sources, size_t count);

/* Writes the pieces of rows that are whole by the window's end. */
berth_status part_write(update_part *self, stream_window window);

/* The first byte that is still to be written, or `end` if that is earlier. */
size_t part_first_needed(const update_part *self, size_t end);

/* Keeps a slow part's update from timing out as an idle one. */
berth_status part_keep_alive(update_part *self);

/* Tells the engine of the outcome, once, and gives it. */
berth_status part_end(update_part *self, berth_error *error);

#endif
