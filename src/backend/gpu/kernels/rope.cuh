/* QK-norm, RoPE and the store into the paged KV cache or a latent cache, fused: a warp takes one
 * head of one row. */
#include "backend/gpu/kernels/rows.cuh"

/* A lane's values of one head, as a few pairs. The first `step.pairs` of the warp's are those that
 * RoPE turns together; the rest of the head is paired up in the same way, and left as it is. */
template <uint32_t HEAD> struct head_fragment {
    static constexpr uint32_t PAIRS = HEAD / 2 / WARP;
    float value[PAIRS][2];
};

/* Calls `visit(i, half, dimension)` for each of the lane's values. */
template <uint32_t HEAD, typename Visit>
DEVICE void for_each_dimension(const rope_op &step, Visit visit) {
    uint32_t all = (uint32_t)step.cache.head_size / 2, turned = (uint32_t)step.pairs;
    UNROLLED (uint32_t i = 0; i < head_fragment<HEAD>::PAIRS; i++)
        UNROLLED (uint32_t half = 0; half < 2; half++)
            if (uint32_t pair = i * WARP + lane_index(); pair < all)
                visit(i, half, pair + (pair < turned ? half * turned : half ? all : turned));
}

template <uint32_t HEAD>
DEVICE head_fragment<HEAD> load_head(const rope_op &step, const float *values) {
    head_fragment<HEAD> head = {};
    for_each_dimension<HEAD>(step, [&](uint32_t i, uint32_t half, uint32_t dimension) {
        head.value[i][half] = values[dimension];
    });
    return head;
}

/* RMSNorm's factor over all the heads of a row. */
DEVICE float whole_factor(const float *values, uint32_t count, rms_norm norm) {
    float squares = 0;
    for (uint32_t i = lane_index(); norm.weight && i < count; i += WARP)
        squares = fmaf(values[i], values[i], squares);
    return norm_factor(lanes_sum(squares), count, norm.epsilon);
}

template <uint32_t HEAD>
DEVICE head_fragment<HEAD> rotated_head(const rope_op &step, uint32_t row, const float *values,
                                        uint32_t head, rms_norm norm, float factor) {
    uint32_t size = (uint32_t)step.cache.head_size, turned = (uint32_t)step.pairs;
    head_fragment<HEAD> self = load_head<HEAD>(step, values), rotation = {}, weights = {};
    UNROLLED (uint32_t i = 0; i < head_fragment<HEAD>::PAIRS; i++)
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            uint32_t pair = i * WARP + lane_index();
            rotation.value[i][half] = pair < turned
                                          ? row_of(step.cos_sin, row)[half * turned + pair]
                                      : half ? 0.0F
                                             : 1.0F;
        }
    if (norm.weight)
        weights = load_head<HEAD>(step, norm.weight + (step.norm_per_head ? 0 : head * size));
    if (norm.weight && step.norm_per_head) {
        float squares = 0;
        UNROLLED (auto &pair : self.value)
            squares = fmaf(pair[0], pair[0], fmaf(pair[1], pair[1], squares));
        factor = norm_factor(lanes_sum(squares), size, norm.epsilon);
    }
    UNROLLED (uint32_t i = 0; i < head_fragment<HEAD>::PAIRS; i++) {
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            float &value = self.value[i][half];
            value = norm.weight ? (norm.offset + weights.value[i][half]) * (value * factor) : value;
            value = step.clip > 0 ? clamp(value, step.clip) : value;
        }
        auto [x, y] = self.value[i];
        auto [cosine, sine] = rotation.value[i];
        self.value[i][0] = x * cosine - y * sine;
        self.value[i][1] = y * cosine + x * sine;
    }
    return self;
}

/* ---- The range of the cache's format; see rope_op ---- */

/* Magnitudes are compared by their bits, which puts NaN above all. Every lane gets the result. */
template <uint32_t HEAD> DEVICE float largest_in_head(const head_fragment<HEAD> &head) {
    uint32_t largest = 0;
    UNROLLED (auto &pair : head.value)
        largest = most(largest, most(float_bits(fabsf(pair[0])), float_bits(fabsf(pair[1]))));
    return float_from_bits(warp_max(largest));
}

DEVICE float largest_in_row(const float *values, uint32_t count) {
    uint32_t largest = 0;
    for (uint32_t i = lane_index(); i < count; i += WARP)
        largest = most(largest, float_bits(fabsf(values[i])));
    return float_from_bits(warp_max(largest));
}

template <uint32_t HEAD>
DEVICE bool fits_cache(const rope_op &step, const head_fragment<HEAD> &head) {
    return largest_in_head(head) <= largest_of(step.cache.dtype);
}

/* The rule is about the whole row, but a head with a value of ordinary size need not look. */
template <uint32_t HEAD>
DEVICE bool values_underflow(const rope_op &step, uint32_t row, const head_fragment<HEAD> &values) {
    if (step.cache.dtype != BERTH_FLOAT16 || !(largest_in_head(values) < FAINT_IN_FLOAT16))
        return false;
    uint32_t count = (uint32_t)(step.cache.heads * step.cache.head_size);
    float value = largest_in_row(row_of(step.values, row), count);
    float key = largest_in_row(row_of(step.keys, row), count);
    return VALUES_UNDERFLOW(value, key);
}

template <uint32_t HEAD>
DEVICE void store_in_cache(const rope_op &step, uint32_t row, uint32_t kv_slot, uint32_t head,
                           const head_fragment<HEAD> &keys, head_fragment<HEAD> values) {
    uint32_t padded = PADDED_HEAD((uint32_t)step.cache.head_size);
    uint16_t *page = (uint16_t *)head_page(step.cache, padded, kv_slot / PAGE_TOKENS, head);
    bool underflows = values_underflow(step, row, values);
    UNROLLED (auto &pair : values.value)
        UNROLLED (float &value : pair)
            value = step.clip > 0 ? clamp(value, step.clip) : value;
    bool holds = !underflows && fits_cache(step, keys) && fits_cache(step, values);
    for_each_dimension<HEAD>(step, [&](uint32_t i, uint32_t half, uint32_t dimension) {
        float key = holds ? keys.value[i][half] : NAN, value = holds ? values.value[i][half] : 0;
        uint32_t both = step.cache.dtype == BERTH_FLOAT16 ? pair_of<BERTH_FLOAT16>(key, value)
                                                          : pair_of<BERTH_BFLOAT16>(key, value);
        page[key_index(padded, kv_slot % PAGE_TOKENS, dimension)] = (uint16_t)both;
        page[value_index(padded, kv_slot % PAGE_TOKENS, dimension)] = (uint16_t)(both >> 16);
    });
}

/* A norm over all the heads needs the row in one block. Keys are not written back: only the
 * cache's are ever read. */
template <uint32_t HEAD> DEVICE void rope_heads(const row_job &job) {
    const rope_op &step = job.step.rope;
    auto [row, thread, threads] = find_row_thread(job);
    uint32_t size = (uint32_t)step.cache.head_size;
    uint32_t heads = (uint32_t)step.heads, kv_heads = (uint32_t)step.cache.heads;
    bool present = row < *job.rows;
    uint32_t kv_slot = present ? job.input.slot_mapping[row] : 0;
    if (rms_norm norm = thread / WARP < heads ? step.query_norm : step.key_norm; norm.weight)
        prefetch_bytes(norm.weight, size * sizeof(float));
    await_inputs();
    if (!present)
        return;
    float *queries = row_of(step.queries, row), *keys = row_of(step.keys, row);
    float query_factor = 1, key_factor = 1;
    if (!step.norm_per_head && (step.query_norm.weight || step.key_norm.weight)) {
        query_factor = whole_factor(queries, heads * size, step.query_norm);
        key_factor = whole_factor(keys, kv_heads * size, step.key_norm);
        block_barrier();
    }
    for (uint32_t head = thread / WARP; head < heads + kv_heads; head += threads / WARP) {
        if (head < heads) {
            const float *given = step.gated_queries.data
                                     ? row_of(step.gated_queries, row) + 2 * head * size
                                     : queries + head * size;
            head_fragment<HEAD> query =
                rotated_head<HEAD>(step, row, given, head, step.query_norm, query_factor);
            bool fits = fits_cache(step, query);
            for_each_dimension<HEAD>(step, [&](uint32_t i, uint32_t half, uint32_t dimension) {
                queries[head * size + dimension] = fits ? query.value[i][half] : NAN;
            });
        } else {
            head_fragment<HEAD> values =
                load_head<HEAD>(step, row_of(step.values, row) + (head - heads) * size);
            store_in_cache(step, row, kv_slot, head - heads,
                           rotated_head<HEAD>(step, row, keys + (head - heads) * size, head - heads,
                                              step.key_norm, key_factor),
                           values);
        }
    }
}

/* ---- For a latent cache ---- */

/* Value `index` of a rotary part, turned. `given(i)` is its value i before. */
template <typename Given>
DEVICE float turned_value(const latent_rope_op &step, uint32_t row, uint32_t index, Given given) {
    uint32_t pairs = (uint32_t)step.pairs, apart = step.turns_neighbours ? 1 : pairs;
    bool is_second = step.turns_neighbours ? index % 2 : index >= pairs;
    uint32_t pair = step.turns_neighbours ? index / 2 : index - is_second * pairs;
    float cosine = row_of(step.cos_sin, row)[pair], sine = row_of(step.cos_sin, row)[pairs + pair];
    return given(index) * cosine +
           (is_second ? given(index - apart) : -given(index + apart)) * sine;
}

DEVICE void rope_latent_query(const latent_rope_op &step, uint32_t row, uint32_t head) {
    constexpr uint32_t HELD = (MAX_LATENT_KEY - MAX_HEAD_SIZE) / WARP;
    uint32_t size = (uint32_t)step.cache.head_size, turned = 2 * (uint32_t)step.pairs;
    float *query = row_of(step.queries, row) + head * size, values[HELD] = {};
    const float *given = row_of(step.rotary, row) + head * step.rotary_stride;
    UNROLLED (uint32_t i = 0; i < HELD; i++)
        if (uint32_t index = i * WARP + lane_index(); index < turned)
            values[i] = turned_value(step, row, index, [=](uint32_t at) { return given[at]; });
    warp_barrier();
    UNROLLED (uint32_t i = 0; i < HELD; i++)
        if (uint32_t index = i * WARP + lane_index(); index < turned)
            query[step.first_turned + index] = values[i];
    warp_barrier();
    bool fits = largest_in_row(query, size) <= largest_of(step.cache.dtype);
    if (!fits && lane_index() == 0)
        query[0] = NAN;
}

/* The key is not written back, but worked out twice: for its range, and to be stored. */
DEVICE void store_latent_key(const latent_rope_op &step, uint32_t row, uint32_t kv_slot) {
    uint32_t size = (uint32_t)step.cache.head_size, normed = (uint32_t)step.normed;
    uint32_t first = (uint32_t)step.first_turned, turned = 2 * (uint32_t)step.pairs;
    const float *key = row_of(step.keys, row);
    float total = 0, squares = 0;
    for (uint32_t i = lane_index(); step.norm_bias && i < normed; i += WARP)
        total += key[i];
    float mean = lanes_sum(total) / (float)normed;
    for (uint32_t i = lane_index(); i < normed; i += WARP)
        squares = fmaf(key[i] - mean, key[i] - mean, squares);
    float factor = norm_factor(lanes_sum(squares), normed, step.norm.epsilon);
    auto unturned = [&](uint32_t i) {
        return i >= normed ? key[i]
                           : step.norm.weight[i] * ((key[i] - mean) * factor) +
                                 (step.norm_bias ? step.norm_bias[i] : 0);
    };
    auto value = [&](uint32_t i) {
        return i - first >= turned ? unturned(i)
                                   : turned_value(step, row, i - first, [&](uint32_t at) {
                                         return unturned(first + at);
                                     });
    };
    uint32_t largest = 0, latent = 0, rotary = 0;
    for (uint32_t i = lane_index(); i < size; i += WARP) {
        uint32_t before = float_bits(fabsf(unturned(i)));
        largest = most(largest, float_bits(fabsf(value(i))));
        latent = most(latent, i < normed ? before : 0);
        rotary = most(rotary, i - first < turned ? before : 0);
    }
    float latent_size = float_from_bits(warp_max(latent)),
          rotary_size = float_from_bits(warp_max(rotary));
    bool holds = float_from_bits(warp_max(largest)) <= largest_of(step.cache.dtype) &&
                 !(step.cache.dtype == BERTH_FLOAT16 && VALUES_UNDERFLOW(latent_size, rotary_size));
    char *line = latent_line(step.cache, kv_slot / PAGE_TOKENS, kv_slot % PAGE_TOKENS);
    for (uint32_t i = lane_index(); i < LATENT_LINE(size); i += WARP) {
        float stored = holds && i < size ? value(i) : !holds && i == first ? NAN : 0;
        store_bits(line, step.cache.dtype, i, narrowed(stored, step.cache.dtype));
    }
}

DEVICE void rope_latent(const row_job &job) {
    const latent_rope_op &step = job.step.latent_rope;
    row_thread mine = find_row_thread(job);
    uint32_t head = mine.thread / WARP;
    await_inputs();
    if (mine.row >= *job.rows)
        return;
    if (head < step.heads)
        rope_latent_query(step, mine.row, head);
    else if (head == step.heads)
        store_latent_key(step, mine.row, job.input.slot_mapping[mine.row]);
}
