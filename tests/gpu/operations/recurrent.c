/* A recurrent mixer's four operations, one after another as a layer has them. The CPU takes two
 * sequences whole. So does the card, and then in chunks, through slots that start as NaN. */
#include "trial.h"

enum { SEQUENCES = 2, SLOTS = 2 * SEQUENCES, OPS = 4 };

typedef struct mixer_shape {
    const char *name;
    size_t heads, key_heads, key_size, value_size, taps;
    bool is_delta_rule, decay_per_channel;
    gate_kind gate;
    uint32_t length; /* of each sequence */
    size_t launches; /* of a whole run, which has operations fused if it is short */
} mixer_shape;

typedef struct mixer {
    op steps[OPS];
    activations given; /* [query, key, values, gates, dt, betas], for each key head in turn */
    activations channel_decays;
    size_t conv_floats, state_floats;
} mixer;

static const float *random_vector(trial *self, size_t count) {
    return random_rows(self, 1, count, BERTH_FLOAT32).data;
}

static interleaved part_of(activations rows, size_t first, size_t run, size_t all) {
    return (interleaved){{rows.data + first, rows.stride}, (uint32_t)run, (uint32_t)all};
}

/* The constants and inputs, which every run shares. */
static mixer random_mixer(trial *self, mixer_shape is, size_t rows) {
    recurrent_shape shape = {is.heads, is.key_heads, is.key_size, is.value_size,
                             round_up(is.key_size, STATE_MULTIPLE)};
    size_t each = is.heads / is.key_heads, key = is.key_size, run = each * is.value_size;
    size_t all = 2 * (key + run + each), keys = is.key_heads * key, values = is.key_heads * run;
    activations given = random_rows(self, rows, is.key_heads * all, BERTH_FLOAT32);
    conv_op conv = {{{part_of(given, 0, key, all), keys},
                     {part_of(given, key, key, all), keys},
                     {part_of(given, 2 * key, run, all), values}},
                    .channels = 2 * keys + values,
                    .taps = is.taps};
    conv.weights = random_vector(self, conv.channels * is.taps);
    conv.bias = is.is_delta_rule ? NULL : random_vector(self, conv.channels);
    discretize_op inputs = {shape, .dt = part_of(given, 2 * (key + run), each, all),
                            .dt_bias = random_vector(self, is.heads)};
    float *a_log = (float *)random_vector(self, is.heads);
    for (size_t head = 0; head < is.heads; head++)
        a_log[head] -= 2;
    inputs.a_log = a_log;
    if (is.is_delta_rule)
        inputs.betas = part_of(given, all - each, each, all);
    recurrence_op recurrence = {shape, .is_delta_rule = is.is_delta_rule,
                                .decay_per_channel = is.decay_per_channel,
                                .skip = is.is_delta_rule ? NULL : random_vector(self, is.heads)};
    size_t width = is.gate == GATE_SILU_THEN_NORM ? run : is.value_size;
    gate_op gate = {is.gate,
                    .gates = part_of(given, 2 * key + run, run, all),
                    values / width,
                    width,
                    {random_vector(self, values), 1e-3F, 0}};
    return (mixer){{{OP_CONV, .conv = conv},
                    {OP_DISCRETIZE, .discretize = inputs},
                    {OP_RECURRENCE, .recurrence = recurrence},
                    {OP_GATE, .gate = gate}},
                   given,
                   random_rows(self, rows, is.heads * shape.key_stride, BERTH_FLOAT32),
                   (is.taps - 1) * conv.channels,
                   is.heads * shape.key_stride * round_up(is.value_size, STATE_MULTIPLE)};
}

static state_layer blank_state(trial *self, size_t floats) {
    activations slots = blank_rows(self, SLOTS, floats);
    return (state_layer){(char *)slots.data, slots.stride * sizeof(float), 0};
}

/* Gives a copy its own states, and rows for its results. */
static mixer with_room(trial *self, mixer copy, size_t rows) {
    conv_op *conv = &copy.steps[0].conv;
    discretize_op *inputs = &copy.steps[1].discretize;
    recurrence_op *job = &copy.steps[2].recurrence;
    size_t keys = job->shape.key_heads * job->shape.key_size, heads = job->shape.heads;
    conv->state = blank_state(self, copy.conv_floats);
    job->state = blank_state(self, copy.state_floats);
    inputs->given_queries = conv->output = blank_rows(self, rows, conv->channels);
    inputs->given_keys = (activations){conv->output.data + keys, conv->output.stride};
    job->values = (activations){conv->output.data + 2 * keys, conv->output.stride};
    job->queries = inputs->queries =
        blank_rows(self, rows, job->shape.key_heads * job->shape.key_stride);
    job->keys = inputs->keys = copy_rows(self, job->queries, rows);
    inputs->decays = blank_rows(self, rows, heads);
    job->decays = job->decay_per_channel ? copy.channel_decays : inputs->decays;
    job->rates = inputs->rates = blank_rows(self, rows, heads);
    copy.steps[3].gate.values = job->output = blank_rows(self, rows, heads * job->shape.value_size);
    return copy;
}

/* A batch of each sequence's positions from `first` up to `end`, in two spans if there are several.
 * A sequence's rows stay where they are in a whole run, so the row-wise operations do them all. */
static void fill_batch(trial *self, uint32_t length, uint32_t first, uint32_t end) {
    batch *input = &self->input;
    *input->counts = (batch_counts){.rows = SEQUENCES * length};
    for (uint32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        uint32_t row = sequence * length, middle = (first + end + 1) / 2;
        input->pages[sequence] = first > 0 ? input->slot_mapping[row + first - 1] : NO_STATE;
        input->spans[input->counts->spans++] = (span){row + first, middle - first, first, sequence};
        if (middle < end)
            input->spans[input->counts->spans++] =
                (span){row + middle, end - middle, middle, sequence};
        for (uint32_t position = first; position < end; position++)
            input->slot_mapping[row + position] = NO_STATE;
        input->slot_mapping[row + end - 1] = 2 * sequence + (uint32_t)pick(self, 0, 1);
    }
}

static void try_mixer(trial *self, mixer_shape shape) {
    uint32_t rows = SEQUENCES * shape.length;
    begin(self, rows, "recurrent, %s", shape.name);
    self->input.pages = zeros(self, SEQUENCES * sizeof *self->input.pages);
    mixer shared = random_mixer(self, shape, rows);
    mixer cpu = with_room(self, shared, rows), whole = with_room(self, shared, rows);
    size_t width = shape.heads * shape.value_size;
    fill_batch(self, shape.length, 0, shape.length);
    run_on_cpu(self, cpu.steps, OPS);
    run_on_card(self, whole.steps, OPS, (setting){.bucket = rows + 3});
    expect(self, self->launches == shape.launches, "it takes %zu launches", self->launches);
    expect_same(self, whole.steps[0].conv.output, cpu.steps[0].conv.output, rows,
                whole.steps[0].conv.channels, "the convolution");
    expect(self, root_mean_square(cpu.steps[3].gate.values.data, width) > 0,
           "the CPU gives NaN or zeros");
    expect_close(self, whole.steps[3].gate.values, cpu.steps[3].gate.values, rows, width, 1e-4,
                 "against the CPU");

    /* Its recurrence reads the whole run's inputs, which are the same if the convolution is. */
    mixer chunked = with_room(self, shared, rows);
    recurrence_op *job = &chunked.steps[2].recurrence, own = *job;
    *job = whole.steps[2].recurrence;
    job->state = own.state;
    job->output = own.output;
    for (uint32_t first = 0, end, count = 1; first < shape.length;
         first = end, count = count % 10 + 3) {
        end = (uint32_t)size_min(first + count, shape.length);
        fill_batch(self, shape.length, first, end);
        run_on_card(self, (op[]){chunked.steps[0], chunked.steps[2]}, 2,
                    (setting){.bucket = rows, .sm_count = first % 2});
    }
    run_on_card(self, (op[]){chunked.steps[1], chunked.steps[3]}, 2, (setting){.bucket = rows});
    const discretize_op *apart = &chunked.steps[1].discretize,
                        *together = &whole.steps[1].discretize;
    expect_same(self, apart->keys, together->keys, rows, apart->keys.stride, "the keys, unfused");
    expect_same(self, apart->rates, together->rates, rows, shape.heads, "the rates, unfused");
    expect_same(self, chunked.steps[0].conv.output, whole.steps[0].conv.output, rows,
                whole.steps[0].conv.channels, "the convolution, in chunks");
    expect_same(self, chunked.steps[3].gate.values, whole.steps[3].gate.values, rows, width,
                "in chunks");
}

void try_recurrent(trial *self) {
    static const mixer_shape small[] = {
        {"the delta rule", 6, 2, 10, 14, 4, true, false, GATE_NORM_THEN_SILU, 23, 4},
        {"the delta rule, wide", 1, 1, 128, 70, 2, true, false, GATE_NORM_THEN_SILU, 6, 2},
        {"a key that two blocks share", 2, 2, 70, 8, 3, true, false, GATE_NORM_THEN_SILU, 3, 3},
        {"a decay for each channel", 2, 2, 40, 9, MAX_CONV_TAPS, true, true, GATE_SIGMOID, 13, 2},
        {"Mamba-2", 4, 2, 33, 19, 4, false, false, GATE_SILU_THEN_NORM, 13, 3}};
    static const mixer_shape large[] = {
        {"Qwen3.5", 32, 16, 128, 128, 4, true, false, GATE_NORM_THEN_SILU, 300, 4},
        {"Qwen3.5, fused", 32, 16, 128, 128, 4, true, false, GATE_NORM_THEN_SILU, 12, 2},
        {"Nemotron", 64, 8, 128, 64, 4, false, false, GATE_SILU_THEN_NORM, 300, 4}};
    for (size_t i = 0; i < COUNT_OF(small); i++)
        try_mixer(self, small[i]);
    for (size_t i = 0; self->large && i < COUNT_OF(large); i++)
        try_mixer(self, large[i]);
}
