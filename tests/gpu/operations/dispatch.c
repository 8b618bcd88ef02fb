/* Expert parallelism. Several ranks take turns on the one card, and the host carries their
 * messages. Every row must get the CPU's result, and the bits of a card that has all the experts.
 */
#include "backend/gpu/kernels/launch_dispatch.h"
#include "trial.h"

enum { MOST_RANKS = 5, HIDDEN = 72, WIDTH = 16 };

typedef struct dispatch_case {
    const char *name;
    size_t ranks, slots, per_token;
    size_t rows[MOST_RANKS], bucket;
    size_t rounds;  /* that it should take; 0 for messages of fixed size */
    bool is_skewed; /* every choice is on the last rank */
    bool is_latent; /* its rows have no norm */
} dispatch_case;

typedef enum phase { TALLY, SEND, ARRIVE, RETURN } phase;

typedef struct rank_trial {
    gpu_all_to_all hook;
    op step;
    segment only;
    graph_source source;
    dispatch_room room;
    phase next;
    bool is_fixed;
    traffic *sizes;
    arrival came;
    rank_messages messages[MOST_RANKS];
    activations from_cpu, from_one_card;
} rank_trial;

static void launch_phase(gpu_all_to_all *hook, segment_launcher *launches, const dispatch_op *job,
                         row_count rows) {
    const rank_trial *rank = (const rank_trial *)hook;
    if (rank->next == TALLY)
        launch_tally(launches, &rank->room, job, rows, rank->sizes);
    else if (rank->next == SEND)
        launch_send(launches, &rank->room, job, rows, rank->is_fixed);
    else if (rank->next == ARRIVE)
        launch_arrival(launches, &rank->room, job, rank->came);
    else
        launch_return(launches, &rank->room, job, rows, rank->is_fixed);
}

static void run_phase(const trial *self, rank_trial *ranks, size_t count, phase next) {
    for (rank_trial *rank = ranks; rank < ranks + count; rank++) {
        gpu_queue queue = self->queue;
        queue.all_to_all = &rank->hook;
        rank->next = next;
        card_begin_graph();
        gpu_launch_segment(&queue, &rank->source, 0,
                           (gpu_bucket){.rows = (uint32_t)rank->source.max_rows},
                           rank->source.workspace);
        card_run_graph();
    }
}

static void carry(trial *self, berth_transfer from, berth_transfer to) {
    if (expect(self, from.bytes == to.bytes, "%zu bytes are sent, and %zu received", from.bytes,
               to.bytes))
        memcpy(to.data, from.data, to.bytes);
}

static void run_experts(trial *self, rank_trial *ranks, size_t count) {
    for (size_t from = 0; from < count; from++)
        for (size_t to = 0; to < count; to++)
            carry(self, ranks[from].messages[to].records_out, ranks[to].messages[from].records_in);
    run_phase(self, ranks, count, ARRIVE);
    for (size_t from = 0; from < count; from++)
        for (size_t to = 0; to < count; to++)
            carry(self, ranks[from].messages[to].outputs_out, ranks[to].messages[from].outputs_in);
}

/* Also counts the pairs of a row and a rank that it needs. */
static expert_choice *choose(trial *self, const dispatch_case *given, size_t rows, size_t *pairs) {
    expert_choice *choices = zeros(self, rows * given->per_token * sizeof *choices);
    size_t all = given->ranks * given->slots, among = given->is_skewed ? given->slots : all;
    uint32_t *order = random_order(self, among);
    for (size_t row = 0; row < rows; row++) {
        bool needs[MOST_RANKS] = {0};
        for (size_t i = 0; i < given->per_token; i++) {
            size_t other = pick(self, i, among - 1);
            uint32_t drawn = order[other], slot = (uint32_t)(all - among) + drawn;
            order[other] = order[i];
            order[i] = drawn;
            choices[row * given->per_token + i] =
                (expert_choice){slot, random_value(self, BERTH_FLOAT32)};
            *pairs += !needs[slot / given->slots];
            needs[slot / given->slots] = true;
        }
    }
    return choices;
}

static dispatch_op with_weights(dispatch_op job, const twin_matrix parts[3], bool on_card,
                                size_t first_slot) {
    matrix *own[] = {&job.experts.gate, &job.experts.up, &job.experts.down};
    for (size_t i = 0; i < COUNT_OF(own); i++) {
        *own[i] = on_card ? parts[i].card : parts[i].cpu;
        own[i]->data = (const char *)own[i]->data + first_slot * job.experts.block_bytes;
    }
    return job;
}

/* OP_EXPERTS and OP_COMBINE, with every rank's slots. */
static activations without_ranks(trial *self, dispatch_op job, size_t rows, bool on_card) {
    size_t choices = rows * job.experts.per_token;
    job.experts.slots *= job.ranks;
    job.experts.inner = blank_rows(self, choices, WIDTH);
    job.experts.outputs = job.combine.outputs = blank_rows(self, choices, HIDDEN);
    job.combine.hidden = copy_rows(self, job.combine.hidden, rows + 1);
    op steps[] = {{OP_EXPERTS, .experts = job.experts}, {OP_COMBINE, .combine = job.combine}};
    if (rows > 0 && on_card)
        run_on_card(self, steps, COUNT_OF(steps), (setting){.bucket = (uint32_t)rows});
    else if (rows > 0)
        run_on_cpu(self, steps, COUNT_OF(steps));
    return job.combine.hidden;
}

static void *poisoned(trial *self, size_t bytes) {
    return memset(zeros(self, bytes), 0xff, bytes);
}

static void start_rank(trial *self, rank_trial *rank, const dispatch_case *given, dispatch_op job,
                       const twin_matrix parts[3]) {
    size_t rows = given->rows[job.rank];
    job.experts.input = random_rows(self, rows + 1, HIDDEN, BERTH_FLOAT32);
    job.combine.hidden = random_rows(self, rows + 1, HIDDEN, BERTH_FLOAT32);
    self->input.counts =
        copy_of(self, &(batch_counts){.rows = (uint32_t)rows}, sizeof(batch_counts));
    *rank = (rank_trial){
        .hook = {launch_phase},
        .step = {OP_DISPATCH, .dispatch = with_weights(job, parts, true, job.rank * given->slots)},
        .only = {&rank->step, 1},
        .source = {&rank->only, 1, self->input, given->bucket, .max_logits_rows = given->bucket},
        .is_fixed = given->rounds == 0,
        .from_cpu = without_ranks(self, with_weights(job, parts, false, 0), rows, false),
        .from_one_card = without_ranks(self, with_weights(job, parts, true, 0), rows, true)};
    rank->source.workspace = zeros(self, gpu_graph_workspace_bytes(&rank->source));
    graph_bytes bytes =
        lay_out_dispatch_room(&rank->step.dispatch, &rank->source, NULL, NULL).bytes;
    rank->room =
        lay_out_dispatch_room(&rank->step.dispatch, &rank->source, poisoned(self, bytes.workspace),
                              poisoned(self, bytes.lasting));
    rank->room.expert_rows = zeros(self, sizeof *rank->room.expert_rows);
}

static void run_fixed(trial *self, rank_trial *ranks, const dispatch_case *given) {
    run_phase(self, ranks, given->ranks, SEND);
    for (rank_trial *rank = ranks; rank < ranks + given->ranks; rank++)
        rank->came = list_fixed_messages(&rank->room, given->bucket, rank->messages);
    run_experts(self, ranks, given->ranks);
}

static void run_sized(trial *self, rank_trial *ranks, const dispatch_case *given, size_t pairs) {
    size_t count = given->ranks, each = DISPATCH_PARTS * count, records = 0;
    traffic *sizes = poisoned(self, count * each * sizeof *sizes);
    for (size_t i = 0; i < count; i++)
        ranks[i].sizes = sizes + i * each;
    run_phase(self, ranks, count, TALLY);
    dispatch_rounds rounds = {0};
    for (rank_trial *rank = ranks; rank < ranks + count; rank++)
        rounds = plan_rounds(&rank->room, sizes, rank->room.starts);
    expect(self, rounds.count == given->rounds, "it takes %zu rounds", rounds.count);
    run_phase(self, ranks, count, SEND);
    for (size_t round = 0; round < rounds.count; round++) {
        for (rank_trial *rank = ranks; rank < ranks + count; rank++) {
            rank->came =
                list_round_messages(&rank->room, &rounds, rank->room.starts, round, rank->messages);
            records += rank->came.size.records;
        }
        run_experts(self, ranks, count);
    }
    expect(self, records == pairs, "%zu rows travel, and not %zu", records, pairs);
}

/* What an aborted transfer leaves. The card's check of bounds is the judge. */
static void receive_garbage(trial *self, rank_trial *rank) {
    record_shape shape = rank->room.shape;
    for (size_t i = 0; i < rank->came.size.records; i++) {
        const char *header = rank->came.records + i * shape.bytes + shape.row_bytes;
        ((uint32_t *)header)[1 + i % 3] = 1U << 30; /* the first output, their count, or a slot */
    }
    run_phase(self, rank, 1, ARRIVE);
}

static void try_case(trial *self, const dispatch_case *given) {
    begin(self, 1, "dispatch, %s", given->name);
    size_t stride = slot_stride(self, HIDDEN, HIDDEN), pairs = 0, unrun = 0;
    twin_matrix parts[3];
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        parts[i] = random_matrix(self, i < 2 ? WIDTH : HIDDEN, i < 2 ? HIDDEN : WIDTH,
                                 formats[0].format, given->ranks * given->slots, stride);
    dispatch_op job = {
        .experts = {.per_token = given->per_token, .slots = given->slots, .block_bytes = stride},
        .combine = {.per_token = given->per_token, .width = HIDDEN, .scale = 1},
        .ranks = given->ranks};
    if (!given->is_latent)
        job.experts.norm = (rms_norm){random_rows(self, 1, HIDDEN, BERTH_FLOAT32).data, 1e-5F, 0};
    rank_trial ranks[MOST_RANKS];
    for (job.rank = 0; job.rank < given->ranks; job.rank++) {
        job.experts.choices = job.combine.choices =
            choose(self, given, given->rows[job.rank], &pairs);
        start_rank(self, &ranks[job.rank], given, job, parts);
        unrun += given->rows[job.rank] * given->per_token;
    }
    if (given->rounds == 0)
        run_fixed(self, ranks, given);
    else
        run_sized(self, ranks, given, pairs);
    run_phase(self, ranks, given->ranks, RETURN);

    for (size_t i = 0; i < given->ranks; i++) {
        activations found = ranks[i].step.dispatch.combine.hidden;
        size_t rows = given->rows[i] + 1;
        expect_close(self, found, ranks[i].from_cpu, rows, HIDDEN, 0x1p-6, "against the CPU");
        expect_same(self, found, ranks[i].from_one_card, rows, HIDDEN, "against one card");
        unrun -= *ranks[i].room.expert_rows;
    }
    expect(self, unrun == 0, "the ranks' counts of rows are %zu short", unrun);
    if (given->rounds == 0)
        receive_garbage(self, ranks);
}

void try_dispatch(trial *self) {
    static const dispatch_case cases[] = {
        {"one row", 2, 4, 3, {0, 1}, .bucket = 1},
        {"fewer slots than choices", 5, 2, 4, {3, 0, 4, 1, 2}, .bucket = 4, .is_latent = true},
        {"all to one rank", 3, 3, 3, {8, 8, 8}, .bucket = 8, .is_skewed = true},
        {"sized", 5, 2, 4, {7, 0, 19, 1, 2}, .bucket = 32, .rounds = 1},
        {"sized, with no rows", 2, 2, 2, {0, 0}, .bucket = 1, .rounds = 1},
        {"sized to overlap", 2, 1, 1, {256, 1}, .bucket = 1024, .rounds = 2, .is_skewed = true},
        {"sized to fit", 5, 2, 2, {16, 16, 16, 16, 16}, 16, .rounds = 16, .is_skewed = true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        try_case(self, &cases[i]);
    if (self->large)
        try_case(self, &(dispatch_case){
                           "of many rows", 4, 8, 8, {4096, 3000, 0, 256}, 4096, .rounds = 4});
}
