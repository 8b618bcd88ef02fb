#include "api/trainer/mapping.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

/* The index of the rank's first buffer from `index` on, or their count. An empty one has neither
 * memory nor a counter. */
static size_t next_of_rank(const shared_tensors *shared, size_t rank, size_t index) {
    for (; index < shared_buffer_count(shared); index++) {
        const shared_buffer *each = shared_buffer_at(shared, index);
        if (each->rank == rank && (each->memory.bytes > 0 || each->counter.file[0]))
            break;
    }
    return index;
}

static size_t next_to_map(const shared_tensors *shared, size_t rank, size_t index) {
    while ((index = next_of_rank(shared, rank, index)) < shared_buffer_count(shared) &&
           shared_buffer_at(shared, index)->memory.bytes == 0)
        index++;
    return index;
}

/* Lists what each rank is to map next, and says whether there is any. */
static bool list_unmapped(const shared_tensors *shared, size_t ranks, const size_t *cursors,
                          map_list *lists) {
    bool any = false;
    for (size_t rank = 0; rank < ranks; rank++) {
        map_list *list = &lists[rank];
        list->count = 0;
        for (size_t i = cursors[rank];
             list->count < MOST_LISTED &&
             (i = next_to_map(shared, rank, i)) < shared_buffer_count(shared);
             i++)
            list->entries[list->count++] = shared_buffer_at(shared, i)->memory;
        any |= list->count > 0;
    }
    return any;
}

static berth_status map_in_rounds(channel_call *call, shared_tensors *shared, map_list *lists,
                                  mapped_list *mapped, berth_error *error) {
    size_t cursors[BERTH_MAX_RANKS] = {0};
    double since = clock_seconds(), seconds = call->engine->config.options.update_idle_seconds;
    port_query query = {.body = lists,
                        .body_bytes = sizeof *lists,
                        .has_body_for_each = true,
                        .responses = mapped,
                        .response_bytes = sizeof *mapped};
    while (list_unmapped(shared, call->ranks, cursors, lists)) {
        TRY(channel_ask(call, TRAINER_MAP, query, error));
        bool advanced = false;
        for (size_t rank = 0; rank < call->ranks; rank++)
            for (size_t i = 0; i < mapped[rank].count; i++, advanced = true) {
                size_t index = next_to_map(shared, rank, cursors[rank]);
                shared_buffer_at(shared, index)->address = mapped[rank].addresses[i];
                cursors[rank] = index + 1;
            }
        if (advanced)
            since = clock_seconds();
        else if (clock_seconds() > since + seconds)
            return fail(error, BERTH_IO,
                        "after %g seconds, the trainer's GPU has not finished writing the tensors "
                        "that it shared: it has stalled",
                        seconds);
        else
            TRY(channel_linger(call, since, error));
    }
    return BERTH_OK;
}

berth_status map_buffers(channel_call *call, shared_tensors *shared, berth_error *error) {
    map_list *lists = calloc(call->ranks, sizeof *lists);
    mapped_list *mapped = calloc(call->ranks, sizeof *mapped);
    berth_status status = lists && mapped ? map_in_rounds(call, shared, lists, mapped, error)
                                          : fail_memory(error, "a list of tensors");
    free(lists);
    free(mapped);
    return status;
}

/* Every rank unmaps in a call of its own, since several may have mapped one buffer. */
void unmap_buffers(channel_call *call, const shared_tensors *released) {
    channel_ask(call, TRAINER_UNMAP,
                (port_query){.body = &(counter_list){0}, .body_bytes = sizeof(counter_list)}, NULL);
    counter_list *lists = released ? calloc(call->ranks, sizeof *lists) : NULL;
    size_t cursors[BERTH_MAX_RANKS] = {0};
    for (bool any = lists != NULL; any;) {
        any = false;
        for (size_t rank = 0; rank < call->ranks; rank++) {
            counter_list *list = &lists[rank];
            size_t *next = &cursors[rank];
            for (list->count = 0;
                 list->count < MOST_LISTED &&
                 (*next = next_of_rank(released, rank, *next)) < shared_buffer_count(released);
                 ++*next)
                list->entries[list->count++] = shared_buffer_at(released, *next)->counter;
            any |= list->count > 0;
        }
        if (any)
            channel_ask(
                call, TRAINER_UNMAP,
                (port_query){.body = lists, .body_bytes = sizeof *lists, .has_body_for_each = true},
                NULL);
    }
    free(lists);
}
