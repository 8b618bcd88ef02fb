/* Matmuls in every format, on inputs that are ordinary, exact, extreme or not finite. */
#include "trial.h"

typedef enum input_kind {
    INPUT_RANDOM,
    INPUT_EXACT,   /* quantizing changes nothing, so that the sum in double is a tight check */
    INPUT_EXTREME, /* as large as each other, so that 16-bit sums come near to overflowing */
    INPUT_ZERO,
    INPUT_NOT_FINITE
} input_kind;

static void shape_input(trial *self, float *row, size_t columns, input_kind kind,
                        weight_codes codes) {
    float peak = codes == CODES_UINT4 ? 120 : 127;
    size_t signs = pick(self, 0, 255), present = pick(self, 0, 1) ? 255 : pick(self, 0, 255);
    for (size_t i = 0; i < columns; i++) {
        if (kind == INPUT_EXACT)
            row[i] = (i % 16 == 0   ? peak
                      : i % 16 == 1 ? -12
                                    : truncf(row[i] * 18)) /
                     (float)(128 << i / BLOCK % 3 * 4);
        else if (kind == INPUT_EXTREME && present >> i % 8 & 1)
            row[i] = (1 + row[i] / 100) *
                     (signs < 80 || (signs > 160 && signs >> i % 8 & 1) ? -1.0F : 1);
        else if (kind == INPUT_EXTREME || kind == INPUT_ZERO)
            row[i] = 0;
    }
    if (kind == INPUT_NOT_FINITE)
        row[pick(self, 0, columns - 1)] = signs % 3 == 0   ? NAN
                                          : signs % 3 == 1 ? INFINITY
                                                           : -INFINITY;
}

typedef struct estimate {
    double value, slack;
} estimate;

/* A quantized input is within half a step, and a step is at most 4.04/127 of its block's peak. */
static estimate exact_dot(const matmul *job, const known_matrix *weights, const float *input,
                          bool exact, size_t row) {
    size_t columns = weights->packed.columns;
    double sum = 0, squares = 0, slack = 0;
    for (size_t first = 0; first < columns; first += BLOCK) {
        double peak = 0, sizes = 0;
        for (size_t i = first; i < size_min(first + BLOCK, columns); i++) {
            double value =
                (job->norm.weight ? (double)job->norm.offset + job->norm.weight[i] : 1) * input[i];
            sum += value * weights->plain[row * columns + i];
            squares += (double)input[i] * input[i];
            peak = fabs(value) > peak ? fabs(value) : peak;
            sizes += fabsf(weights->plain[row * columns + i]);
        }
        slack += codes_are_integers(weights->packed.format.codes) && !exact ? sizes * peak / 62 : 0;
    }
    double gain = job->norm.weight ? 1 / sqrt(squares / (double)columns + job->norm.epsilon) : 1;
    return (estimate){sum * gain + (weights->packed.bias ? weights->packed.bias[row] : 0),
                      slack * gain};
}

static void check_token(const trial *self, const matmul *job, const known_matrix *matrices,
                        activations before, size_t token, input_kind kind) {
    const float *input = row_of(job->input, job->input_rows, token);
    bool exact = kind == INPUT_EXACT && !job->norm.weight &&
                 job->up.format.codes == job->weights.format.codes;
    for (size_t row = 0; row < job->weights.rows; row++) {
        float found = row_of(job->output, job->output_rows, token)[row];
        if (kind == INPUT_NOT_FINITE) {
            /* ReLU rightly turns minus infinity into 0. */
            require(self, !isfinite(found) || (job->epilogue == EPILOGUE_RELU2 && found == 0),
                    "reference", "hid a NaN or an infinity");
            continue;
        }
        estimate sum = exact_dot(job, &matrices[0], input, exact, row);
        double expected = sum.value * job->scale, slack = sum.slack * job->scale;
        if (job->epilogue == EPILOGUE_ADD)
            expected += row_of(before, job->output_rows, token)[row];
        if (job->epilogue == EPILOGUE_SWIGLU) {
            estimate up = exact_dot(job, &matrices[1], input, exact, row);
            double gate = sum.value / (1 + exp(-sum.value)); /* its slope is at most 1.1 */
            expected = gate * up.value;
            slack = 1.1 * sum.slack * (fabs(up.value) + up.slack) + fabs(gate) * up.slack;
        }
        if (job->epilogue == EPILOGUE_RELU2) {
            expected = sum.value > 0 ? sum.value * sum.value : 0;
            slack = sum.slack * (2 * fabs(sum.value) + sum.slack);
        }
        if (!(fabs(found - expected) <= slack))
            require_close(self, found, expected, "a bad matmul");
    }
}

/* The activation's slope is at most 1.1 in the gate, and 1 in the up. */
static void check_clamped(const trial *self, const matmul *job, const known_matrix *weights,
                          size_t token) {
    const float *input = row_of(job->input, job->input_rows, token);
    double limit = job->clamp.limit;
    for (size_t i = 0; i < job->weights.rows / 2; i++) {
        estimate gate = exact_dot(job, weights, input, false, 2 * i);
        estimate up = exact_dot(job, weights, input, false, 2 * i + 1);
        double low = fmin(gate.value, limit), open = low / (1 + exp(-job->clamp.alpha * low));
        double expected = open * (fmax(fmin(up.value, limit), -limit) + 1);
        float found = row_of(job->output, job->output_rows, token)[i];
        if (!(fabs(found - expected) <= 1.1 * gate.slack * (limit + 1) + fabs(open) * up.slack))
            require_close(self, found, expected, "a bad clamped activation");
    }
}

/* The reference takes the job whole, and the others in random parts. */
static void multiply_in_parts(trial *self, const kernel_set *kernels, size_t set,
                              const matmul *job) {
    size_t out_tiles = divide_up(job->weights.rows, OUT_TILE);
    matmul_part part = {.job = job};
    for (; part.first_token < job->tokens; part.first_token += part.tokens) {
        size_t left = job->tokens - part.first_token;
        part.tokens = set == 0 || random_at(set, self->draws) % 2 ? left : divide_up(left, 2);
        for (part.first_out_tile = 0; part.first_out_tile < out_tiles;
             part.first_out_tile += part.out_tiles) {
            part.out_tiles = set == 0 ? out_tiles : size_min(2, out_tiles - part.first_out_tile);
            part.same_tokens = part.first_out_tile > 0;
            kernels->multiply(&part, self->workspace);
        }
    }
}

void try_matmul(trial *self, size_t round, size_t tokens) {
    size_t rows = pick(self, 1, round % 3 ? 64 : 150),
           columns = pick(self, 1, tokens % 8 ? 90 : MAX_COLUMNS);
    weight_codes codes =
        round % 28 < 14 ? CODES_NONE : (weight_codes)pick(self, CODES_FP8, CODES_NVFP4);
    weight_codes up_codes =
        pick(self, 0, 3) ? codes : (weight_codes)pick(self, CODES_NONE, CODES_NVFP4);
    known_matrix matrices[2];
    matrices[0] = random_matrix(self, rows, columns, codes, round % 2);
    matrices[1] = random_matrix(self, rows, columns, up_codes, false);
    matmul job = {matrices[0].packed, matrices[1].packed, .tokens = tokens, .scale = 0.75F};
    job.epilogue = (linear_epilogue)pick(self, EPILOGUE_STORE, EPILOGUE_CLAMPED);
    job.clamp = (clamped_swiglu){1.5F, 1.702F};
    bool is_clamped = job.epilogue == EPILOGUE_CLAMPED;
    job.input = random_rows(self, tokens, columns);
    if (pick(self, 0, 1))
        job.norm =
            (rms_norm){random_floats(self, columns, BERTH_FLOAT32), 1e-3F, (float)pick(self, 0, 1)};
    uint32_t *reversed = room_for(self, tokens * sizeof *reversed);
    for (size_t i = 0; i < tokens; i++)
        reversed[i] = (uint32_t)(tokens - 1 - i);
    job.input_rows = pick(self, 0, 1) ? reversed : NULL;
    job.output_rows = pick(self, 0, 1) ? reversed : NULL;
    input_kind *kinds = room_for(self, tokens * sizeof *kinds);
    for (size_t token = 0; token < tokens; token++) {
        kinds[token] = (input_kind)pick(self, INPUT_RANDOM,
                                        pick(self, 0, 2) ? INPUT_EXTREME : INPUT_NOT_FINITE);
        shape_input(self, row_of(job.input, job.input_rows, token), columns, kinds[token], codes);
    }

    activations before = random_rows(self, tokens, rows), expected = before;
    size_t bytes = tokens * before.stride * sizeof(float);
    for (size_t set = 0; set < self->set_count; set++) {
        job.output =
            (activations){memcpy(room_for(self, bytes), before.data, bytes), before.stride};
        multiply_in_parts(self, self->sets[set], set, &job);
        expected = set == 0 ? job.output : expected;
        record(self, set, job.output, expected.data, tokens, is_clamped ? rows / 2 : rows);
    }
    /* On other weights than bfloat16, the sets that round have the reference's bits too. */
    bool rounds = is_bfloat16(job.weights.format) || is_bfloat16(job.up.format);
    for (size_t i = 0; !rounds && i < self->rounding_count; i++) {
        job.output.data = memcpy(room_for(self, bytes), before.data, bytes);
        multiply_in_parts(self, self->rounding[i], 0, &job);
        require_same(self, self->rounding[i], job.output, expected.data, tokens,
                     is_clamped ? rows / 2 : rows);
    }
    job.output = expected;
    for (size_t token = 0; token < tokens; token++)
        if (!is_clamped)
            check_token(self, &job, matrices, before, token, kinds[token]);
        else if (kinds[token] != INPUT_NOT_FINITE)
            check_clamped(self, &job, matrices, token);
}

/* A set that rounds its inputs is exact on rounded ones, whichever tokens it takes together. */
void try_rounding_set(trial *self, const kernel_set *set, size_t tokens) {
    size_t rows = pick(self, 1, 150), columns = pick(self, 1, MAX_COLUMNS);
    known_matrix weights = random_matrix(self, rows, columns, CODES_NONE, false);
    matmul job = {weights.packed, .tokens = tokens, .scale = 1, .epilogue = EPILOGUE_STORE};
    job.input = random_rows(self, tokens, columns);
    row_of(job.input, NULL, 0)[columns - 1] = float_from_bits(0x7fffffff); /* rounds up to -0 */
    activations together = job.output = random_rows(self, tokens, rows);
    matmul_part part = {.job = &job, .tokens = tokens, .out_tiles = divide_up(rows, OUT_TILE)};
    set->multiply(&part, self->workspace);

    job.output = random_rows(self, tokens, rows);
    for (part.tokens = 1; part.first_token < tokens; part.first_token++) {
        size_t token = part.first_token;
        float *input = row_of(job.input, NULL, token);
        for (size_t i = 0; weights.packed.format.dtype == BERTH_BFLOAT16 && i < columns; i++)
            input[i] = bfloat16_widen(bfloat16_narrow(input[i]));
        set->multiply(&part, self->workspace);
        check_token(self, &job, &weights, together, token, token ? INPUT_RANDOM : INPUT_NOT_FINITE);
        for (size_t row = 0; row < rows; row++)
            require(self,
                    plain_bits(row_of(together, NULL, token)[row]) ==
                        plain_bits(row_of(job.output, NULL, token)[row]),
                    set->name, "rounds otherwise, or depends on the other tokens");
    }
}
