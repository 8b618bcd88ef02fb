/* Cuts a step's attention into tasks, once for all the layers. A CUDA graph can't know its
 * sequences' lengths, so this is done on the device, by one block. jobs.h says what a task is.
 *
 * A partial result costs as much to store and merge as it has queries. So a tile with few queries
 * is cut finely, and a prompt's only if it is a large share of the step. */
#ifndef BERTH_BACKEND_GPU_KERNELS_TASKS_CUH
#define BERTH_BACKEND_GPU_KERNELS_TASKS_CUH

#include "backend/gpu/kernels/common.cuh"

/* The positions that a query sees, or with picks the places in its list of them. */
struct visible_range {
    uint32_t first, last;
};

DEVICE visible_range visible_from(const task_rules &rules, const query_tile &tile, uint32_t query) {
    uint32_t position = tile.first_position + (tile.first_query + query) / rules.group;
    return {position >= rules.window ? position + 1 - rules.window : 0,
            least(position, rules.most_picks - 1)};
}

DEVICE visible_range visible_from_any(const task_rules &rules, const query_tile &tile) {
    return {visible_from(rules, tile, 0).first, visible_from(rules, tile, tile.queries - 1).last};
}

/* Calls `visit(tile, first, end)` with each query tile and its KV tiles. A warp takes a span. Under
 * the causal mask late rows see the most, so they go first. */
template <typename Visit> DEVICE void for_each_query_tile(const attention_job &job, Visit visit) {
    const task_rules &rules = job.rules;
    for (uint32_t i = warp_index(); i < job.input.counts->spans; i += block_warps()) {
        span rows = job.input.spans[i];
        uint32_t queries = rows.rows * rules.group,
                 tiles = divide_up_32(queries, rules.tile_queries);
        for (uint32_t at = lane_index(); at < tiles; at += WARP) {
            uint32_t first = (tiles - 1 - at) * rules.tile_queries;
            query_tile tile = {rows.first_row, rows.first_position, rows.first_page, first,
                               least(queries - first, rules.tile_queries)};
            visible_range seen = visible_from_any(rules, tile);
            visit(tile, seen.first / rules.tile_positions, seen.last / rules.tile_positions + 1);
        }
    }
}

/* How finely the step is cut. */
struct grain {
    uint32_t share;      /* the KV tiles for each multiprocessor */
    uint32_t piece;      /* the most KV tiles in a task, for few queries, if under a partition */
    uint32_t least_lead; /* the partitions of a first section */
};

enum { FEW_QUERIES = 32 };

/* Calls `visit(first, end, tasks)` with each section's KV tiles, and the tasks that share them. The
 * order of the merges lets a block merge partitions only from the first on. So the first section
 * may have several, and every other has one. */
template <typename Visit>
DEVICE void for_each_section(grain cuts, uint32_t queries, uint32_t first, uint32_t end,
                             Visit visit) {
    bool has_few = queries <= FEW_QUERIES, has_pieces = has_few && cuts.piece < PARTITION_TILES;
    uint32_t lead = most(cuts.least_lead, cuts.share / PARTITION_TILES / (has_few ? 8 : 2));
    for (uint32_t next; first < end; first = next, lead = 1) {
        next = least(end, (first / PARTITION_TILES + lead) * PARTITION_TILES);
        visit(first, next, has_pieces ? divide_up_32(next - first, cuts.piece) : 1);
    }
}

/* The tasks of a partition or more are listed before the rest, so that the short ones fill the gaps
 * at the end. */
struct task_tally {
    uint64_t long_tasks, short_tasks, partials;
};

DEVICE bool is_long(uint32_t tiles, uint32_t tasks) {
    return tasks == 1 && tiles >= PARTITION_TILES;
}

/* Adds what a query tile needs to `all`, and returns what that had. */
DEVICE task_tally reserve(task_tally &all, grain cuts, uint32_t queries, uint32_t first,
                          uint32_t end, uint32_t &sections) {
    uint32_t long_tasks = 0, short_tasks = 0, partials = 0;
    sections = 0;
    for_each_section(cuts, queries, first, end, [&](uint32_t from, uint32_t to, uint32_t tasks) {
        long_tasks += is_long(to - from, tasks);
        short_tasks += is_long(to - from, tasks) ? 0 : tasks;
        partials += tasks > 1 ? to - from : 0;
        sections++;
    });
    partials += sections > 1 ? sections : 0;
    return {atomic_add(&all.long_tasks, (uint64_t)long_tasks),
            atomic_add(&all.short_tasks, (uint64_t)short_tasks),
            atomic_add(&all.partials, (uint64_t)partials * queries)};
}

DEVICE void write_tasks(const attention_job &job, task_tally &all, grain cuts, query_tile tile,
                        uint32_t first, uint32_t end) {
    uint32_t sections;
    task_tally next = reserve(all, cuts, tile.queries, first, end, sections);
    auto take_partials = [&](uint32_t count) {
        return (uint32_t)(next.partials += count * tile.queries) - count * tile.queries;
    };
    partial_merge whole = {};
    if (sections > 1)
        whole = {take_partials(sections), sections, sections, IN_OUTPUT};
    uint32_t section = 0;
    for_each_section(
        cuts, tile.queries, first, end, [&](uint32_t from, uint32_t to, uint32_t tasks) {
            uint32_t result = sections > 1 ? whole.first + section++ * tile.queries : IN_OUTPUT;
            uint32_t count = to - from;
            partial_merge partition = {};
            if (tasks > 1)
                partition = {take_partials(count), count, tasks, result};
            for (uint32_t i = 0; i < tasks; i++) {
                uint32_t before = count * i / tasks;
                job.list.tasks[is_long(count, tasks) ? next.long_tasks++ : next.short_tasks++] = {
                    tile,
                    from + before,
                    from + count * (i + 1) / tasks,
                    tasks > 1 ? partition.first + before * tile.queries : result,
                    {partition, whole}};
            }
        });
}

/* The block calls `visit` for each query tile, with a tally that begins at `start`. */
template <typename Visit>
DEVICE task_tally tally_tiles(const attention_job &job, task_tally start, Visit visit) {
    static_assert(sizeof(task_tally) <= TASK_TALLY_BYTES);
    task_tally &all = *(task_tally *)shared_memory();
    block_barrier();
    if (thread_index() == 0)
        all = start;
    block_barrier();
    for_each_query_tile(
        job, [&](query_tile tile, uint32_t first, uint32_t end) { visit(all, tile, first, end); });
    block_barrier();
    return all;
}

DEVICE void list_tasks(const attention_job &job) {
    const task_rules &rules = job.rules;
    await_inputs();
    task_tally tiles =
        tally_tiles(job, {}, [](task_tally &all, query_tile, uint32_t first, uint32_t end) {
            atomic_add(&all.partials, (uint64_t)(end - first));
        });
    uint32_t share =
        (uint32_t)least<uint64_t>(tiles.partials * rules.slices, UINT32_MAX) / rules.sm_count;
    grain cuts = {share, most(share, 1U), 1};
    task_tally needed;
    /* Until the workspace has room, which it has at the latest when nothing is cut. */
    for (;;) {
        needed = tally_tiles(job, {},
                             [&](task_tally &all, query_tile tile, uint32_t first, uint32_t end) {
                                 uint32_t sections;
                                 reserve(all, cuts, tile.queries, first, end, sections);
                             });
        if (needed.long_tasks + needed.short_tasks <= rules.most_tasks &&
            needed.partials <= rules.most_partials)
            break;
        if (cuts.piece < PARTITION_TILES)
            cuts.piece = PARTITION_TILES;
        else
            cuts.least_lead += cuts.least_lead / 4 + 1;
    }
    tally_tiles(job, {0, needed.long_tasks, 0},
                [&](task_tally &all, query_tile tile, uint32_t first, uint32_t end) {
                    write_tasks(job, all, cuts, tile, first, end);
                });
    if (thread_index() == 0)
        *job.list.count = (uint32_t)(needed.long_tasks + needed.short_tasks);
}

#endif
