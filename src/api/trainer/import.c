/* berth_update_import: weights by CUDA IPC. The ranks write straight from the trainer's memory. */
#include <stdlib.h>

#include "api/trainer/chunks.h"
#include "api/trainer/mapping.h"
#include "base/sized.h"

typedef struct ipc_import {
    channel_call call;
    berth_handles asked;
    gpu_uuid gpus[BERTH_MAX_RANKS];
    manifest listed;
    shared_tensors shared;
    bool is_chunk;

    /* Each name once. A source's `offset` is the index of its first copy in `by_name`. */
    manifest distinct;
    const tensor_source **by_name;
} ipc_import;

/* ---- The pickles --------------------------------------------------------------------------- */

static berth_status read_root(ipc_import *self, const pickle_value *root, size_t index,
                              berth_error *error) {
    berth_framing framing = self->asked.framing;
    if (framing == BERTH_SGLANG_PICKLES)
        return shared_read_sglang(&self->shared, root, index, error);
    if (framing == BERTH_ONE_BY_ONE || pickle_is_sequence(root))
        return shared_read_each(&self->shared, root, &self->listed, error);
    if (framing != BERTH_FLATTENED && framing != BERTH_PACKED_CHUNKS)
        return fail(error, BERTH_INVALID, "framing %d is not one for handles", framing);
    self->is_chunk = framing == BERTH_PACKED_CHUNKS;
    return shared_read_by_gpu(&self->shared, root, self->is_chunk ? NULL : &self->listed, error);
}

static berth_status read_pickles(ipc_import *self, berth_error *error) {
    const berth_handles *asked = &self->asked;
    size_t most = asked->framing == BERTH_SGLANG_PICKLES ? BERTH_MAX_RANKS : 1;
    if (!asked->pickles || asked->pickle_count < 1 || asked->pickle_count > most)
        return fail(error, BERTH_INVALID, "there are %zu pickles, but there must be from 1 to %zu",
                    asked->pickle_count, most);
    port_query identities = {.responses = self->gpus, .response_bytes = sizeof *self->gpus};
    TRY(channel_ask(&self->call, TRAINER_IDENTIFY, identities, error));
    self->shared = (shared_tensors){.gpus = self->gpus, .ranks = self->call.ranks};
    TRY(manifest_add(&self->listed, asked->tensors, asked->count, error));
    for (size_t i = 0; i < asked->pickle_count; i++) {
        pickle read;
        berth_status status =
            pickle_read(&read, asked->pickles[i].data, asked->pickles[i].bytes, error);
        if (status == BERTH_OK)
            status = read_root(self, read.root, i, error);
        pickle_free(&read);
        TRY(status);
    }
    return BERTH_OK;
}

/* ---- Which rank has which tensor ----------------------------------------------------------- */

static const shared_buffer *holder_of(const ipc_import *self, const tensor_source *copy) {
    return shared_holder(&self->shared, (size_t)(copy - self->shared.copies.tensors));
}

/* By name, and then so that two copies for one rank in one pickle are neighbours. */
static int compare_copies(const void *first, const void *second, void *self) {
    const tensor_source *a = *(const tensor_source *const *)first;
    const tensor_source *b = *(const tensor_source *const *)second;
    int order = strcmp(a->name, b->name);
    size_t a_place = holder_of(self, a)->pickle * BERTH_MAX_RANKS + holder_of(self, a)->rank;
    size_t b_place = holder_of(self, b)->pickle * BERTH_MAX_RANKS + holder_of(self, b)->rank;
    return order != 0 ? order : (a_place > b_place) - (a_place < b_place);
}

static berth_status check_alike(const ipc_import *self, const tensor_source *earlier,
                                const tensor_source *copy, berth_error *error) {
    const shared_buffer *first = holder_of(self, earlier), *second = holder_of(self, copy);
    if (first->rank == second->rank && first->pickle == second->pickle)
        return fail(error, BERTH_INVALID, "%s is given twice", copy->name);
    if (earlier->stored_type != copy->stored_type || earlier->rank != copy->rank ||
        earlier->bytes != copy->bytes ||
        memcmp(earlier->shape, copy->shape, sizeof copy->shape) != 0)
        return fail(error, BERTH_INVALID,
                    "%s has one shape or dtype for rank %zu, and another for %zu", copy->name,
                    first->rank, second->rank);
    return BERTH_OK;
}

static berth_status list_distinct(ipc_import *self, berth_error *error) {
    const manifest *copies = &self->shared.copies;
    self->by_name = (const tensor_source **)calloc(copies->count + 1, sizeof(tensor_source *));
    if (!self->by_name)
        return fail_memory(error, "a list of tensors");
    for (size_t i = 0; i < copies->count; i++)
        self->by_name[i] = &copies->tensors[i];
    qsort_r((void *)self->by_name, copies->count, sizeof(tensor_source *), compare_copies, self);
    for (size_t i = 0; i < copies->count; i++) {
        tensor_source copy = *self->by_name[i];
        copy.offset = i;
        TRY(i > 0 && strcmp(self->by_name[i - 1]->name, copy.name) == 0
                ? check_alike(self, self->by_name[i - 1], self->by_name[i], error)
                : manifest_add_copy(&self->distinct, &copy, error));
    }
    return BERTH_OK;
}

static char *locate(const void *context, const tensor_source *source, size_t offset, size_t rank) {
    const ipc_import *self = context;
    const manifest *distinct = &self->distinct;
    bool is_last = source + 1 == distinct->tensors + distinct->count;
    size_t end = is_last ? self->shared.copies.count : source[1].offset;
    for (size_t i = source->offset; i < end; i++) {
        const shared_buffer *holder = holder_of(self, self->by_name[i]);
        if (holder->rank == rank)
            return holder->address + self->by_name[i]->offset + offset;
    }
    return NULL;
}

static bool any_rank_lacks(const ipc_import *self, const weight_batch *tensors) {
    for (size_t i = 0; i < tensors->count; i++)
        for (size_t rank = 0; rank < self->call.ranks; rank++)
            if (!locate(self, tensors->items[i].source, 0, rank))
                return true;
    return false;
}

static berth_status import_tensors(ipc_import *self, update_part *part, berth_error *error) {
    close_chunk_stream(&self->call); /* which would lose its staging */
    TRY(list_distinct(self, error));
    TRY(part_admit(part, self->distinct.tensors, self->distinct.count));
    self->call.update = part->update;
    TRY(map_buffers(&self->call, &self->shared, error));
    staged_tensors where = {locate, self, self->call.staging};
    bool passes = any_rank_lacks(self, &part->tensors);
    if (!passes ||
        channel_stage(&self->call, staged_transit_bytes(&part->tensors), error) == BERTH_OK)
        part_write(part, (stream_window){.end = SIZE_MAX, .staged = &where});
    if (passes)
        channel_stage(&self->call, 0, NULL);
    return error->status;
}

/* ---- The call ------------------------------------------------------------------------------ */

static berth_status take_channel(ipc_import *self, const berth_handles *handles,
                                 berth_error *error) {
    TRY(sized_read(&self->asked, sizeof self->asked, handles, "berth_handles", error));
    if (!self->call.engine->device->accelerator)
        return fail(error, BERTH_UNSUPPORTED,
                    "CUDA IPC needs an engine on a GPU, and this one is on the CPU. Send the "
                    "weights by gloo, as a folder or as an upload");
    self->call.watch = self->asked.watch;
    return channel_take(&self->call, NULL, error);
}

/* Even a refused call's pickles are read, for their counters. */
static berth_status run(ipc_import *self, const berth_update *update, berth_error *error) {
    berth_error unreadable = {0};
    read_pickles(self, &unreadable);
    const berth_error *refusal = self->asked.refusal;
    update_part part;
    part_open(&part, self->call.engine, update,
              refusal && refusal->status != BERTH_OK ? refusal : &unreadable);
    if (self->is_chunk)
        import_chunk(&self->call, &part, &self->asked, &self->listed, &self->shared);
    else if (part.outcome.status == BERTH_OK)
        import_tensors(self, &part, &part.outcome);
    if (shared_buffer_count(&self->shared) > 0)
        unmap_buffers(&self->call, &self->shared);
    berth_status status = part_end(&part, error);
    part_free(&part);
    return status;
}

berth_status berth_update_import(berth_engine *engine, const berth_update *update,
                                 const berth_handles *handles, berth_error *error) {
    ipc_import self = {0};
    berth_error cause;
    channel_call_init(&self.call, engine, (berth_watch){0});
    berth_status status = take_channel(&self, handles, &cause) == BERTH_OK
                              ? run(&self, update, error)
                              : part_refuse(engine, update, &cause, error);
    channel_give_back(&self.call);
    manifest_free(&self.listed);
    manifest_free(&self.distinct);
    shared_tensors_free(&self.shared);
    free((void *)self.by_name);
    return status;
}
