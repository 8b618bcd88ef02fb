/* What attention over either kind of cache does with a task: the online softmax, the partial
 * results of split-KV (flash-decoding), and their merges.
 *
 * A warp's 16 queries are the rows of mma's A, so a lane has two, one in each half. Scores are
 * multiplied by log2(e), so that exp2 serves. */
#ifndef BERTH_BACKEND_GPU_KERNELS_SECTIONS_CUH
#define BERTH_BACKEND_GPU_KERNELS_SECTIONS_CUH

#include "backend/gpu/kernels/arrivals.cuh"
#include "backend/gpu/kernels/layout.cuh"
#include "backend/gpu/kernels/tasks.cuh"

struct alignas(8) softmax {
    float peak;  /* the highest score */
    float total; /* of 2^(score - peak) */
};

/* Its peak is finite, so that merging it with another changes nothing, on either side. */
DEVICE softmax empty_softmax() {
    return {-FLT_MAX, 0};
}

struct rescale {
    float before, now;
};

DEVICE float rescaled_sum(rescale weights, float sum, float addition) {
    return fmaf(addition, weights.now, sum * weights.before);
}

DEVICE rescale merge_softmax(softmax &all, softmax part) {
    float peak = fmaxf(all.peak, part.peak);
    rescale weights = {power_of_two(all.peak - peak), power_of_two(part.peak - peak)};
    all = {peak, rescaled_sum(weights, all.total, part.total)};
    return weights;
}

/* A lane has these positions of a tile's scores, or dimensions of a query or its sums, and the
 * next, in each run of eight. */
DEVICE uint32_t lane_dimension(uint32_t run) {
    return run * 8 + 2 * lane_place();
}

/* Scales and masks the scores of the KV tile at position `start`, and makes their softmax weights
 * an A fragment for each 16 positions. Merges its softmaxes into `all`, and says how to merge the
 * sums.
 */
template <berth_dtype DTYPE, uint32_t RUNS>
DEVICE void weigh_scores(uint32_t (&weights)[RUNS / 2][4], rescale (&rescales)[2],
                         softmax (&all)[2], const float (&products)[RUNS][4], uint32_t start,
                         const visible_range (&seen)[2], float scale) {
    float scores[2][2 * RUNS];
    bool is_masked = false;
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        UNROLLED (uint32_t i = 0; i < 2 * RUNS; i++)
            scores[half][i] = products[i / 2][2 * half + i % 2] * (scale * LOG2_E);
        is_masked |= start < seen[half].first || start + RUNS * 8 - 1 > seen[half].last;
    }
    if (is_masked) {
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            uint32_t distance = start + lane_dimension(0) - seen[half].first;
            UNROLLED (uint32_t i = 0; i < 2 * RUNS; i++)
                if (distance + i / 2 * 8 + i % 2 > seen[half].last - seen[half].first)
                    scores[half][i] = -INFINITY;
        }
    }
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        softmax tile = empty_softmax();
        UNROLLED (float score : scores[half])
            tile.peak = fmaxf(tile.peak, score);
        tile.peak = lanes_max<QUAD>(tile.peak);
        UNROLLED (float &score : scores[half])
            tile.total += score = power_of_two(score - tile.peak);
        tile.total = lanes_sum<QUAD>(tile.total);
        UNROLLED (uint32_t run = 0; run < RUNS; run++)
            weights[run / 2][run % 2 * 2 + half] =
                pair_of<DTYPE>(scores[half][2 * run], scores[half][2 * run + 1]);
        rescales[half] = merge_softmax(all[half], tile);
    }
}

/* ---- A block's task ---- */

/* In shared memory, since the registers are needed for the matmuls. Behind it are parked each
 * thread's two softmaxes of the task's earlier partitions. */
struct alignas(VEC_BYTES) task_room {
    attention_task task;
    uint32_t slice, answer;
};

DEVICE softmax &parked_softmax(task_room &room, uint32_t half) {
    static_assert(sizeof(task_room) + 2 * sizeof(softmax) == TASK_ROOM_BYTES(1));
    return ((softmax *)(&room + 1))[2 * thread_index() + half];
}

/* One of the task's queries. */
struct query_place {
    uint32_t row, head;
    bool is_present;
};

DEVICE query_place place_of(const attention_job &job, const task_room &room, uint32_t query) {
    const query_tile &tile = room.task.tile;
    uint32_t number = tile.first_query + query, group = job.rules.group;
    uint32_t head = room.slice / job.rules.value_slices * group + number % group;
    return {tile.first_row + number / group, head, query < tile.queries && head < job.op.heads};
}

/* The block narrows `count` queries into the first lines of shared memory, with zeros up to a
 * multiple of MMA_M lines. `find(i)` gives query i, or null for zeros. */
template <berth_dtype DTYPE, typename Find>
DEVICE void stage_queries(uint32_t count, uint32_t size, Find find) {
    for (uint32_t at = warp_index(); at < divide_up_32(count, MMA_M) * MMA_M; at += block_warps()) {
        uint32_t *line = (uint32_t *)(shared_memory() + at * STAGED_LINE_BYTES(size));
        const float *query = at < count ? find(at) : nullptr;
        auto value = [&](uint32_t i) { return query && i < size ? query[i] : 0; };
        UNROLLED_BY (4, uint32_t i = 2 * lane_index(); i < LATENT_LINE(size); i += 2 * WARP)
            line[i / 2] = pair_of<DTYPE>(value(i), value(i + 1));
    }
}

DEVICE float *partial_at(const attention_job &job, const task_room &room, uint32_t index) {
    return job.partials +
           ((size_t)index * job.rules.slices + room.slice) * PARTIAL_FLOATS(job.rules.width);
}

/* Where a query's sums go, how many of them, and by what they are multiplied first. */
struct destination {
    float *sums;
    uint32_t size;
    float factor;
};

/* A partial result gets its softmax from the thread that `leads`. An output is normalised once it
 * `is_whole`, when a sink joins the softmax as its last score. */
DEVICE destination find_destination(const attention_job &job, const task_room &room,
                                    uint32_t result, uint32_t query, softmax all, bool leads,
                                    bool is_whole) {
    query_place place = place_of(job, room, query);
    uint32_t width = job.rules.width;
    if (!place.is_present)
        return {};
    if (result != IN_OUTPUT) {
        float *partial = partial_at(job, room, result + query);
        if (leads)
            *(softmax *)(partial + width) = all;
        return {partial, width, 1};
    }
    uint32_t size = job.rules.value_size, before = room.slice % job.rules.value_slices * width;
    float factor =
        job.op.sinks ? merge_softmax(all, {job.op.sinks[place.head] * LOG2_E, 1}).before : 1;
    return {row_of(job.op.output, place.row) + place.head * size + before,
            least(size - before, width), is_whole ? factor * reciprocal(all.total) : 1};
}

/* Merging an empty softmax can change the sign of a zero, so none is left negative. */
DEVICE float scaled_for(const destination &to, float sum) {
    return sum * to.factor + 0.0F;
}

/* A warp's results for the partition so far: RUNS runs of eight dimensions, not yet normalised. */
template <uint32_t RUNS> struct partition_sums {
    float sums[RUNS][4];
    softmax all[2];
};

/* Call it after each KV tile. At a partition's end it merges that into those before it, whose sums
 * wait in the task's own result, since that happens seldom. ALIGNED says that outputs are whole
 * pairs. */
template <bool ALIGNED, uint32_t RUNS>
DEVICE void end_kv_tile(const attention_job &job, task_room &room, partition_sums<RUNS> &partition,
                        uint32_t kv_tile, uint32_t first_query, uint32_t first_dimension) {
    const attention_task &task = room.task;
    bool keeps_tiles = task.merges[0].tasks > 0, is_last = kv_tile + 1 == task.end_tile;
    if (!keeps_tiles && !is_last && (kv_tile + 1) % PARTITION_TILES != 0)
        return;
    bool is_first = keeps_tiles || kv_tile / PARTITION_TILES == task.first_tile / PARTITION_TILES;
    uint32_t result =
        task.result + (keeps_tiles ? (kv_tile - task.first_tile) * task.tile.queries : 0);
    uint32_t dimension = first_dimension + lane_dimension(0);
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        softmax all = is_first ? empty_softmax() : parked_softmax(room, half);
        rescale weights = merge_softmax(all, partition.all[half]);
        parked_softmax(room, half) = all;
        partition.all[half] = empty_softmax();
        destination to = find_destination(job, room, result, first_query + half * 8 + lane_row(),
                                          all, dimension == 0, is_last);
        /* Counted from the lane's first dimension, each run's is a constant, and needs no register.
         */
        float *own = to.sums + dimension;
        int32_t left = (int32_t)(to.size - dimension);
        two_floats pairs[RUNS] = {};
        UNROLLED (int32_t run = 0; !is_first && run < (int32_t)RUNS; run++) {
            if (ALIGNED && run * 8 < left)
                pairs[run] = *(two_floats *)(own + run * 8);
            UNROLLED (int32_t i = 0; !ALIGNED && i < 2; i++)
                if (run * 8 + i < left)
                    pairs[run].value[i] = own[run * 8 + i];
        }
        UNROLLED (int32_t run = 0; run < (int32_t)RUNS; run++) {
            UNROLLED (int32_t i = 0; i < 2; i++) {
                float &sum = partition.sums[run][2 * half + i], &value = pairs[run].value[i];
                value = scaled_for(to, rescaled_sum(weights, value, sum));
                sum = 0;
                if (!ALIGNED && run * 8 + i < left)
                    own[run * 8 + i] = value;
            }
            if (ALIGNED && run * 8 < left)
                *(two_floats *)(own + run * 8) = pairs[run];
        }
    }
}

/* A thread merges four dimensions of one query at a time, with TOGETHER loads on their way. */
template <uint32_t TOGETHER>
DEVICE void merge_partials(const attention_job &job, const task_room &room,
                           const partial_merge &merge) {
    uint32_t queries = room.task.tile.queries, fours = job.rules.width / 4;
    uint32_t apart = queries * job.rules.slices * PARTIAL_FLOATS(job.rules.width) / 4;
    ROLLED (uint32_t item = thread_index(); item < queries * fours; item += block_threads()) {
        uint32_t query = item / fours, four = item % fours;
        const four_floats *next = (const four_floats *)partial_at(job, room, merge.first + query);
        softmax all = empty_softmax();
        four_floats sums = {};
        ROLLED (int32_t left = (int32_t)merge.count; left > 0; left -= (int32_t)TOGETHER) {
            four_floats parts[TOGETHER] = {};
            uint64_t softmaxes[TOGETHER] = {};
            UNROLLED (int32_t i = 0; i < (int32_t)TOGETHER; i++, next += apart)
                if (i < left) {
                    parts[i] = load_fresh(next + four);
                    softmaxes[i] = load_fresh((const uint64_t *)(next + fours));
                }
            UNROLLED (int32_t i = 0; i < (int32_t)TOGETHER && i < left; i++) {
                rescale weights =
                    merge_softmax(all, {float_from_bits((uint32_t)softmaxes[i]),
                                        float_from_bits((uint32_t)(softmaxes[i] >> 32))});
                UNROLLED (uint32_t j = 0; j < 4; j++)
                    sums.value[j] = rescaled_sum(weights, sums.value[j], parts[i].value[j]);
            }
        }
        destination to = find_destination(job, room, merge.result, query, all, four == 0, true);
        UNROLLED (uint32_t j = 0; j < 4; j++)
            if (four * 4 + j < to.size)
                to.sums[four * 4 + j] = scaled_for(to, sums.value[j]);
    }
}

/* The grid is persistent: after its first task a block draws a ticket for the next. The list was
 * written before the kernel ahead started, so `attend` is called before await_inputs. */
template <uint32_t TOGETHER = 12, typename Attend>
DEVICE void for_each_task(const attention_job &job, task_room &room, Attend attend) {
    uint32_t slices = job.rules.slices;
    ROLLED (uint32_t number = block_index(); number < load_fresh(job.list.count) * slices;) {
        if (thread_index() < sizeof(attention_task) / 4)
            ((uint32_t *)&room.task)[thread_index()] =
                load_fresh((const uint32_t *)&job.list.tasks[number / slices] + thread_index());
        if (thread_index() == 0)
            room.slice = number % slices;
        block_barrier();
        attend();
        ROLLED (const partial_merge &merge : room.task.merges) {
            if (merge.tasks == 0)
                continue;
            if (!block_arrives_last(&job.arrivals[merge.first * slices + room.slice], merge.tasks,
                                    room.answer))
                break;
            merge_partials<TOGETHER>(job, room, merge);
        }
        number = next_task(job.tickets, load_fresh(job.list.count) * slices, room.answer);
    }
    await_inputs();
}

#endif
