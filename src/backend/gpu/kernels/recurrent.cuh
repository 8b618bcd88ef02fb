/* Recurrent layers: the short convolution, the gated delta rule and Mamba-2, and the row-wise work
 * before and after them. */
#include "backend/gpu/kernels/arrivals.cuh"
#include "backend/gpu/kernels/rows.cuh"

DEVICE const float *interleaved_at(const interleaved &values, uint32_t row, uint32_t index) {
    return row_of(values.rows, row) + index / values.run * values.run_stride + index % values.run;
}

/* ---- Rows ---- */

/* Other blocks of this launch may have made the values. */
DEVICE float warp_squares(const float *values, uint32_t count) {
    float squares = 0;
    UNROLLED_BY (4, uint32_t i = lane_index(); i < count; i += WARP) {
        float value = load_fresh(values + i);
        squares = fmaf(value, value, squares);
    }
    return lanes_sum(squares);
}

/* A warp takes one head's query or key, if `wants` it by its address. */
template <typename Wants>
DEVICE void copy_heads(const discretize_op &step, row_thread mine, Wants wants) {
    uint32_t size = (uint32_t)step.shape.key_size, stride = (uint32_t)step.shape.key_stride;
    for (uint32_t task = mine.thread / WARP; task < 2 * step.shape.key_heads;
         task += mine.threads / WARP) {
        bool is_key = task % 2;
        const float *from =
            row_of(is_key ? step.given_keys : step.given_queries, mine.row) + task / 2 * size;
        if (!wants(from))
            continue;
        float *to = row_of(is_key ? step.keys : step.queries, mine.row) + task / 2 * stride,
              factor = 1;
        if (step.betas.rows.data)
            factor = (is_key ? 1 : 1 / sqrtf((float)size)) /
                     sqrtf(warp_squares(from, size) + L2_NORM_EPSILON);
        UNROLLED_BY (4, uint32_t i = lane_index(); i < stride; i += WARP)
            to[i] = i < size ? from[i] * factor : 0;
    }
}

/* A thread takes one head's decay and rate. */
DEVICE void find_rates(const discretize_op &step, row_thread mine) {
    for (uint32_t head = mine.thread; head < step.shape.heads; head += mine.threads) {
        float time = softplus(*interleaved_at(step.dt, mine.row, head) + step.dt_bias[head]);
        row_of(step.decays, mine.row)[head] = exponential(-exponential(step.a_log[head]) * time);
        row_of(step.rates, mine.row)[head] =
            step.betas.rows.data ? sigmoid(*interleaved_at(step.betas, mine.row, head)) : time;
    }
}

DEVICE void discretize_row(const row_job &job) {
    row_thread mine = find_row_thread(job);
    await_inputs();
    if (mine.row >= *job.rows)
        return;
    copy_heads(job.step.discretize, mine, [](const float *) { return true; });
    find_rates(job.step.discretize, mine);
}

/* For a warp. A lane reads back only what it wrote itself. It takes a few values at a time, since
 * its loads could not pass its stores. */
DEVICE void gate_group(const gate_op &step, uint32_t row, uint32_t group) {
    constexpr uint32_t together = 4;
    uint32_t width = (uint32_t)step.width, first = group * width;
    float *values = row_of(step.values, row) + first;
    const float *gates = interleaved_at(step.gates, row, first);
    auto update = [&](auto change) {
        for (uint32_t start = lane_index(); start < width; start += together * WARP) {
            float changed[together];
            UNROLLED (uint32_t i = 0; i < together; i++) {
                uint32_t at = start + i * WARP < width ? start + i * WARP : start;
                changed[i] = change(load_fresh(values + at), at);
            }
            UNROLLED (uint32_t i = 0; i < together; i++)
                if (start + i * WARP < width)
                    store_fresh(values + start + i * WARP, changed[i]);
        }
    };
    bool gates_last = step.kind == GATE_NORM_THEN_SILU;
    if (!gates_last)
        update([&](float value, uint32_t i) {
            return value * (step.kind == GATE_SIGMOID ? sigmoid(gates[i]) : silu(gates[i]));
        });
    if (step.kind == GATE_SIGMOID)
        return;
    float factor = norm_factor(warp_squares(values, width), width, step.norm.epsilon);
    const float *weights = step.norm.weight + (gates_last ? 0 : first);
    update([&](float value, uint32_t i) {
        float normed = (step.norm.offset + weights[i]) * (value * factor);
        return gates_last ? normed * silu(gates[i]) : normed;
    });
}

DEVICE void gate_groups(const row_job &job) {
    row_thread mine = find_row_thread(job);
    await_inputs();
    if (mine.row < *job.rows && mine.thread / WARP < job.step.gate.groups)
        gate_group(job.step.gate, mine.row, mine.thread / WARP);
}

/* ---- Sequences ---- */

/* One sequence's rows, in the order of their positions. */
struct sequence_rows {
    uint32_t count, source;
    uint32_t first_row, first_count, second_row;
};

DEVICE uint32_t row_at(const sequence_rows &rows, uint32_t token) {
    return token < rows.first_count ? rows.first_row + token
                                    : rows.second_row + token - rows.first_count;
}

/* Calls `visit(rows, block)` for each of a sequence's job.blocks. A graph does not know how many
 * sequences it will have, so the grid takes them in turns. No other kernel of the step writes a
 * layer's state, so `visit` may load it before await_inputs. */
template <typename Visit> DEVICE void for_each_sequence(const row_job &job, Visit visit) {
    const span *spans = job.input.spans;
    uint32_t count = job.input.counts->spans;
    for (uint32_t task = block_index(); task < count * job.blocks; task += grid_blocks()) {
        uint32_t index = task / job.blocks;
        span first = spans[index], second = {};
        if (index > 0 && spans[index - 1].first_page == first.first_page)
            continue;
        if (index + 1 < count && spans[index + 1].first_page == first.first_page)
            second = spans[index + 1];
        visit(sequence_rows{first.rows + second.rows, job.input.pages[first.first_page],
                            first.first_row, first.rows, second.first_row},
              task % job.blocks);
    }
    await_inputs();
}

DEVICE float *state_in(const state_layer &state, uint32_t slot) {
    return (float *)(state.data + slot * state.slot_bytes);
}

DEVICE activations conv_input_of(const conv_op &step, uint32_t channel) {
    activations found = {};
    UNROLLED (const auto &input : step.inputs) {
        if (channel < input.channels)
            found = {(float *)interleaved_at(input.values, 0, channel), input.values.rows.stride};
        channel -= (uint32_t)input.channels; /* once it is found, this wraps around */
    }
    return found;
}

/* The window ends with the newest input, so a convolution with fewer taps leaves its start unused.
 */
DEVICE void convolve_channel(const row_job &job, const sequence_rows &rows, uint32_t channel) {
    constexpr uint32_t newest = MAX_CONV_TAPS - 1,
                       together = 8; /* loads that are on their way at once */
    const conv_op &step = job.step.conv;
    uint32_t oldest = MAX_CONV_TAPS - (uint32_t)step.taps;
    activations input = conv_input_of(step, channel);
    float weights[MAX_CONV_TAPS] = {}, window[MAX_CONV_TAPS] = {},
          bias = step.bias ? step.bias[channel] : 0;
    UNROLLED (uint32_t i = 0; i < MAX_CONV_TAPS; i++) {
        if (i >= oldest)
            weights[i] = step.weights[channel * step.taps + i - oldest];
        if (i >= oldest && i < newest && rows.source != NO_STATE)
            window[i] = state_in(step.state, rows.source)[(i - oldest) * step.channels + channel];
    }
    await_inputs();
    for (uint32_t first = 0; first < rows.count; first += together) {
        float inputs[together];
        uint32_t slots[together];
        UNROLLED (uint32_t t = 0; t < together; t++) {
            uint32_t row = row_at(rows, least(first + t, rows.count - 1));
            inputs[t] = *row_of(input, row);
            slots[t] = job.input.slot_mapping[row];
        }
        UNROLLED (uint32_t t = 0; t < together; t++) {
            if (first + t >= rows.count)
                break;
            float sum = bias;
            window[newest] = inputs[t];
            UNROLLED (uint32_t i = 0; i < MAX_CONV_TAPS; i++)
                sum = i >= oldest ? fmaf(weights[i], window[i], sum) : sum;
            row_of(step.output, row_at(rows, first + t))[channel] = silu(sum);
            UNROLLED (uint32_t i = 0; i < newest; i++)
                window[i] = window[i + 1];
            if (slots[t] == NO_STATE)
                continue;
            UNROLLED (uint32_t i = 0; i < newest; i++)
                if (i >= oldest)
                    state_in(step.state, slots[t])[(i - oldest) * step.channels + channel] =
                        window[i];
        }
    }
}

/* With OP_DISCRETIZE fused, a block goes on with the queries and keys that lie in its channels. The
 * last block, which most often has none, finds the rates. */
DEVICE void convolve_sequences(const mixer_job &both) {
    const row_job &job = both.own;
    for_each_sequence(job, [&](const sequence_rows &rows, uint32_t block) {
        uint32_t channel = block * block_threads() + thread_index();
        if (channel < job.step.conv.channels)
            convolve_channel(job, rows, channel);
        if (!both.fuses)
            return;
        await_inputs();
        block_barrier();
        for (uint32_t token = 0; token < rows.count; token++) {
            row_thread mine = {row_at(rows, token), thread_index(), block_threads()};
            const float *own = row_of(job.step.conv.output, mine.row) + block * block_threads();
            copy_heads(both.discretize, mine, [=](const float *head) {
                return head >= own && head < own + block_threads();
            });
            if (block + 1 == job.blocks)
                find_rates(both.discretize, mine);
        }
    });
}

/* A lane's channels of a key, a query, or a column of the state: four of every STATE_MULTIPLE. */
struct lane_channels {
    four_floats run[WIDEST_RECURRENT_KEY / STATE_MULTIPLE];
};

/* Calls `visit(run, i)` for each of those that a head has. */
template <typename Visit> DEVICE void for_each_channel(uint32_t key_stride, Visit visit) {
    UNROLLED (uint32_t run = 0; run < WIDEST_RECURRENT_KEY / STATE_MULTIPLE; run++)
        if (run * STATE_MULTIPLE < key_stride)
            UNROLLED (uint32_t i = 0; i < 4; i++)
                visit(run, i);
}

DEVICE four_floats *lane_run(const float *channels, uint32_t run) {
    return (four_floats *)channels + run * COLUMN_LANES + lane_index() % COLUMN_LANES;
}

DEVICE lane_channels load_channels(const float *channels, uint32_t key_stride) {
    lane_channels loaded = {};
    UNROLLED (uint32_t run = 0; run < WIDEST_RECURRENT_KEY / STATE_MULTIPLE; run++)
        if (run * STATE_MULTIPLE < key_stride)
            loaded.run[run] = *lane_run(channels, run);
    return loaded;
}

DEVICE float dot_channels(const lane_channels &a, const lane_channels &b, uint32_t key_stride) {
    float sums[4] = {};
    for_each_channel(key_stride, [&](uint32_t run, uint32_t i) {
        sums[i] = fmaf(a.run[run].value[i], b.run[run].value[i], sums[i]);
    });
    return lanes_sum<COLUMN_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* What a token needs first, which is loaded while the token before it is worked on. */
struct column_token {
    lane_channels key;
    float value, decay, rate;
    uint32_t row, slot;
};

/* A column past the value's size is padding. It takes part in the shuffles, with zeros. */
DEVICE void recur_column(const row_job &job, const sequence_rows &rows, uint32_t head,
                         uint32_t column) {
    const recurrence_op &step = job.step.recurrence;
    uint32_t stride = (uint32_t)step.shape.key_stride, size = (uint32_t)step.shape.value_size;
    uint32_t key = head / (uint32_t)(step.shape.heads / step.shape.key_heads) * stride;
    uint32_t offset =
        (head * divide_up_32(size, STATE_MULTIPLE) * STATE_MULTIPLE + column) * stride;
    auto load_token = [&](uint32_t token) {
        uint32_t row = row_at(rows, least(token, rows.count - 1));
        return column_token{load_channels(row_of(step.keys, row) + key, stride),
                            column < size ? row_of(step.values, row)[head * size + column] : 0,
                            step.decay_per_channel ? 0 : row_of(step.decays, row)[head],
                            row_of(step.rates, row)[head],
                            row,
                            job.input.slot_mapping[row]};
    };
    lane_channels state = {};
    if (rows.source != NO_STATE)
        state = load_channels(state_in(step.state, rows.source) + offset, stride);
    await_inputs();
    column_token next = load_token(0);
    ROLLED (uint32_t token = 0; token < rows.count; token++) {
        column_token in = next;
        if (step.decay_per_channel) {
            lane_channels decays =
                load_channels(row_of(step.decays, in.row) + head * stride, stride);
            for_each_channel(stride, [&](uint32_t run, uint32_t i) {
                state.run[run].value[i] *= decays.run[run].value[i];
            });
        } else {
            for_each_channel(
                stride, [&](uint32_t run, uint32_t i) { state.run[run].value[i] *= in.decay; });
        }
        lane_channels query = load_channels(row_of(step.queries, in.row) + key, stride);
        next = load_token(token + 1);
        float update =
            in.rate * (in.value - (step.is_delta_rule ? dot_channels(state, in.key, stride) : 0));
        for_each_channel(stride, [&](uint32_t run, uint32_t i) {
            state.run[run].value[i] =
                fmaf(in.key.run[run].value[i], update, state.run[run].value[i]);
        });
        float sum = dot_channels(state, query, stride);
        if (column < size && lane_index() % COLUMN_LANES == 0)
            row_of(step.output, in.row)[head * size + column] =
                step.skip ? fmaf(step.skip[head], in.value, sum) : sum;
        UNROLLED (uint32_t run = 0; run < WIDEST_RECURRENT_KEY / STATE_MULTIPLE; run++)
            if (in.slot != NO_STATE && run * STATE_MULTIPLE < stride)
                *lane_run(state_in(step.state, in.slot) + offset, run) = state.run[run];
    }
}

/* A block has STATE_MULTIPLE columns of one head. With OP_GATE fused, the head's last block to
 * finish gates it. */
DEVICE void recur_sequences(const mixer_job &both) {
    const row_job &job = both.own;
    uint32_t heads = (uint32_t)job.step.recurrence.shape.heads, head_blocks = job.blocks / heads;
    for_each_sequence(job, [&](const sequence_rows &rows, uint32_t block) {
        uint32_t head = block / head_blocks;
        recur_column(job, rows, head,
                     block % head_blocks * STATE_MULTIPLE + thread_index() / COLUMN_LANES);
        if (!both.fuses || !block_arrives_last(&both.arrivals[rows.first_row * heads + head],
                                               head_blocks, *(uint32_t *)shared_memory()))
            return;
        for (uint32_t token = warp_index(); token < rows.count; token += block_warps())
            gate_group(both.gate, row_at(rows, token), head);
    });
}
