/* Expert parallelism: the kernels on either side of the all-to-all that takes tokens to their
 * experts. They only copy, so no result depends on where a row has been. */
#include "backend/gpu/kernels/common.cuh"

/* The slot within `rank` that a choice names, or NO_SLOT. */
DEVICE uint32_t slot_on_rank(const send_job &job, uint32_t choice, uint32_t rank) {
    uint32_t slot = job.choices[choice].slot - rank * job.shape.slots;
    return slot < job.shape.slots ? slot : NO_SLOT;
}

DEVICE uint32_t choices_on_rank(const send_job &job, uint32_t row, uint32_t rank) {
    uint32_t count = 0;
    for (uint32_t i = 0; row < *job.rows && i < job.shape.per_token; i++)
        count += slot_on_rank(job, row * job.shape.per_token + i, rank) != NO_SLOT;
    return count;
}

DEVICE uint32_t rows_in_part(const send_job &job) {
    return divide_up_32(*job.rows, DISPATCH_PARTS);
}

/* A block counts what its part of the rows has for each rank. The order of a part's records is left
 * to chance: no token's result depends on its neighbours. */
DEVICE void tally_part(const send_job &job) {
    uint32_t ranks = job.shape.ranks;
    traffic *sums = (traffic *)shared_memory();
    for (uint32_t rank = thread_index(); rank < ranks; rank += block_threads())
        sums[rank] = {};
    await_inputs();
    block_barrier();
    uint32_t pairs = rows_in_part(job) * ranks, first = block_index() * pairs;
    for (uint32_t pair = first + thread_index(); pair < first + pairs; pair += block_threads()) {
        uint32_t rank = pair % ranks, count = choices_on_rank(job, pair / ranks, rank);
        if (count > 0)
            job.ahead[pair] = {atomic_add(&sums[rank].records, 1U),
                               atomic_add(&sums[rank].outputs, count)};
    }
    block_barrier();
    for (uint32_t rank = thread_index(); rank < ranks; rank += block_threads())
        job.sizes[block_index() * ranks + rank] = sums[rank];
}

/* A message of fixed size has a record for every row of the bucket, which is the grid. What a rank
 * has for itself is put straight among what it receives. */
DEVICE record_place fixed_place(const send_job &job, uint32_t row, uint32_t rank) {
    uint32_t message = rank == job.rank ? job.shape.ranks + rank : rank;
    uint32_t record = message * grid_blocks() + row;
    return {record, record * job.shape.rank_choices,
            (job.rank * grid_blocks() + row) * job.shape.rank_choices};
}

DEVICE record_place sized_place(const send_job &job, uint32_t row, uint32_t rank) {
    record_place start = job.starts[row / rows_in_part(job) * job.shape.ranks + rank];
    traffic ahead = job.ahead[row * job.shape.ranks + rank];
    return {start.record + ahead.records, start.returned + ahead.outputs,
            start.output + ahead.outputs};
}

DEVICE void write_header(const send_job &job, uint32_t row, uint32_t rank, record_place place,
                         uint32_t count) {
    record_header *header = (record_header *)(job.records + (size_t)place.record * job.shape.bytes +
                                              job.shape.row_bytes);
    uint32_t outputs = job.starts ? count : job.shape.rank_choices, named = 0;
    header->factor = count > 0 && job.input.factors ? job.input.factors[row] : 1;
    header->first_output = place.output;
    header->outputs = outputs;
    for (uint32_t choice = row * job.shape.per_token; named < count; choice++)
        if (uint32_t slot = slot_on_rank(job, choice, rank); slot != NO_SLOT) {
            job.places[choice] = place.returned + named;
            header->slots[named++] = slot;
        }
    while (named < outputs)
        header->slots[named++] = NO_SLOT;
}

/* A block for each row. First a thread writes its header for each rank, and then all copy the row
 * to the records of the ranks that need it. */
DEVICE void send_row(const send_job &job) {
    uint32_t *needed = (uint32_t *)shared_memory(), *records = needed + 1, row = block_index();
    if (thread_index() == 0)
        *needed = 0;
    await_inputs();
    block_barrier();
    for (uint32_t rank = thread_index(); rank < job.shape.ranks; rank += block_threads()) {
        uint32_t count = choices_on_rank(job, row, rank);
        if (count == 0 && job.starts)
            continue;
        record_place place = job.starts ? sized_place(job, row, rank) : fixed_place(job, row, rank);
        write_header(job, row, rank, place, count);
        if (count > 0)
            records[atomic_add(needed, 1U)] = place.record;
    }
    block_barrier();
    uint32_t copies = *needed, vectors = copies > 0 ? job.shape.row_bytes / VEC_BYTES : 0;
    for (uint32_t at = thread_index(); at < vectors; at += block_threads()) {
        vec128 values = ((const vec128 *)(job.input.data + row * job.input.stride))[at];
        for (uint32_t i = 0; i < copies; i++)
            ((vec128 *)(job.records + (size_t)records[i] * job.shape.bytes))[at] = values;
    }
}

/* A block for each record, whose row it copies once for each of its experts here.
 *
 * When a rank is lost, the others' transfers are aborted, and their queued steps run on over
 * whatever the messages hold. So no header is trusted: a bad access would also end the context of a
 * trainer that shares the GPU. */
DEVICE void receive_record(const arrival_job &job) {
    await_inputs();
    if (grid_thread() == 0)
        *job.rows = job.outputs;
    const char *record = job.records + (size_t)block_index() * job.shape.bytes;
    const record_header *header = (const record_header *)(record + job.shape.row_bytes);
    uint32_t first = header->first_output, outputs = header->outputs, count = 0;
    if (outputs > job.shape.rank_choices || (uint64_t)first + outputs > job.outputs)
        return;
    while (count < outputs && header->slots[count] < job.shape.slots)
        count++;
    for (uint32_t i = thread_index(); i < outputs; i += block_threads()) {
        job.choices[first + i].slot = i < count ? header->slots[i] : NO_SLOT;
        job.narrow.factors[first + i] = header->factor;
    }
    if (count == 0)
        return;
    if (thread_index() == 0)
        atomic_add(job.expert_rows, (uint64_t)count);
    for (uint32_t at = thread_index(); at < job.shape.row_bytes / VEC_BYTES;
         at += block_threads()) {
        vec128 values = ((const vec128 *)record)[at];
        for (uint32_t i = 0; i < count; i++)
            ((vec128 *)(job.narrow.data + (first + i) * job.narrow.stride))[at] = values;
    }
}
