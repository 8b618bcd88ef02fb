/* Runs llama.cpp, or ik_llama.cpp if IK_LLAMA is defined, in the ways that llama-bench can't.
 * bench/peers.py compiles it against the peer's own headers and libraries.
 *
 *   driver system [OPTION...]                                 prints its instruction sets
 *   driver decode MODEL TOKENS SEQUENCES PROMPT [OPTION...]   times a batch; prints JSON
 *   driver logits MODEL TOKENS SEQUENCES PATH [OPTION...]     writes float32 logits to PATH
 *
 * TOKENS is a file of int32 [sequences][length]. Options are spelled as for llama-bench. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llama.h"

#ifdef IK_LLAMA
typedef int verdict;
#else
typedef bool verdict;
#endif

enum { MOST_EXPERTS = 4096 };

typedef struct run {
    struct llama_model_params loading;
    struct llama_context_params running;
    struct llama_model *model;
    struct llama_context *context;
    struct llama_batch batch;
    llama_token *tokens;
    int sequences, length;
    bool counting;
    int layers, experts; /* with a router, and reached in all of those */
} run;

static void require(bool condition, const char *problem, const char *subject) {
    if (condition)
        return;
    fprintf(stderr, "driver: %s %s\n", problem, subject);
    exit(1);
}

static void set_option(run *self, const char *name, const char *value) {
    int number = strcmp(value, "on") == 0 ? 1 : atoi(value);
    if (strcmp(name, "-t") == 0)
        self->running.n_threads = self->running.n_threads_batch = number;
    else if (strcmp(name, "-ub") == 0)
        self->running.n_ubatch = number;
#ifdef IK_LLAMA
    else if (strcmp(name, "-fa") == 0)
        self->running.flash_attn = self->loading.flash_attn = number;
    else if (strcmp(name, "-fmoe") == 0)
        self->running.fused_moe_up_gate = number;
    else if (strcmp(name, "-mla") == 0)
        self->running.mla_attn = self->loading.mla = number;
    else if (strcmp(name, "-rcache") == 0)
        self->running.rope_cache = number;
    else if (strcmp(name, "-rtr") == 0)
        self->loading.repack_tensors = number;
    else if (strcmp(name, "-thp") == 0)
        self->loading.use_thp = number;
    else if (strcmp(name, "-mqkv") == 0)
        self->loading.merge_qkv = number;
    else if (strcmp(name, "-muge") == 0)
        self->loading.merge_up_gate_exps = number;
#else
    else if (strcmp(name, "-fa") == 0)
        self->running.flash_attn_type =
            strcmp(value, "auto") == 0 ? LLAMA_FLASH_ATTN_TYPE_AUTO : number;
#endif
    else
        require(false, "set_option() in bench/peer/driver.c does not know the option", name);
}

static void read_tokens(run *self, const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "can't open", path);
    size_t count = (size_t)ftell(file) / sizeof *self->tokens;
    rewind(file);
    self->tokens = calloc(count, sizeof *self->tokens);
    require(self->tokens && fread(self->tokens, sizeof *self->tokens, count, file) == count,
            "can't read", path);
    fclose(file);
    require(self->sequences > 0 && count % (size_t)self->sequences == 0,
            "the sequences are not of one length in", path);
    self->length = (int)count / self->sequences;
}

/* The peer first asks whether a node is wanted, and runs the graph whole if none is. */
static verdict count_experts(struct ggml_tensor *node, bool asking, void *context) {
    run *self = context;
    if (asking)
        return self->counting && strncmp(node->name, "ffn_moe_topk-", 13) == 0 &&
               !strchr(node->name, ' ');
    bool reached[MOST_EXPERTS] = {false};
    for (int64_t token = 0; token < node->ne[1]; token++) {
        const uint32_t *chosen = (const uint32_t *)((char *)node->data + token * node->nb[1]);
        for (int64_t i = 0; i < node->ne[0]; i++) {
            require(chosen[i] < MOST_EXPERTS, "too many experts in", node->name);
            self->experts += !reached[chosen[i]];
            reached[chosen[i]] = true;
        }
    }
    self->layers++;
    return true;
}

static void open_context(run *self, int sequences) {
    int tokens = sequences * self->length;
    self->running.n_ctx = self->running.n_batch = tokens;
    self->running.n_seq_max = sequences;
    self->context = llama_init_from_model(self->model, self->running);
    require(self->context, "can't make", "a context");
    self->batch = llama_batch_init(tokens, 0, 1);
}

/* Runs positions `begin` up to `end` of some sequences, with logits from position `wanted` on. */
static void step(run *self, const llama_token *tokens, int sequences, int begin, int end,
                 int wanted) {
    struct llama_batch *batch = &self->batch;
    batch->n_tokens = 0;
    for (int sequence = 0; sequence < sequences; sequence++)
        for (int position = begin; position < end; position++) {
            int row = batch->n_tokens++;
            batch->token[row] = tokens[sequence * self->length + position];
            batch->pos[row] = position;
            batch->n_seq_id[row] = 1;
            batch->seq_id[row][0] = sequence;
            batch->logits[row] = position >= wanted;
        }
    require(llama_decode(self->context, *batch) == 0, "the peer failed", "a step");
    llama_synchronize(self->context);
}

static double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Watching the routers cuts the graph up, so only the last step is watched, and it is not timed. */
static void time_decode(run *self, int prompt) {
    int last = self->length - 1;
    require(prompt > 0 && prompt < last, "the prompt leaves", "nothing to time");
    self->running.cb_eval = count_experts;
    self->running.cb_eval_user_data = self;
    open_context(self, self->sequences);
    for (int position = 0; position < prompt; position++) /* as recurrent layers need, in a batch */
        step(self, self->tokens, self->sequences, position, position + 1, position);
    double start = clock_seconds();
    for (int position = prompt; position < last; position++)
        step(self, self->tokens, self->sequences, position, position + 1, position);
    double seconds = clock_seconds() - start;
    self->counting = true;
    step(self, self->tokens, self->sequences, last, last + 1, last);
    require(self->layers > 0, "found no router", "in the peer's graph");
    printf("{\"tokens_per_second\": %f, \"experts_reached\": %f}\n",
           self->sequences * (last - prompt) / seconds, (double)self->experts / self->layers);
}

static void write_logits(run *self, const char *path) {
    size_t vocabulary = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(self->model));
    FILE *file = fopen(path, "wb");
    require(file, "can't create", path);
    for (int sequence = 0; sequence < self->sequences; sequence++) {
        /* The peers have no call in common that empties a context. */
        open_context(self, 1);
        step(self, self->tokens + sequence * self->length, 1, 0, self->length, 0);
        for (int position = 0; position < self->length; position++) {
            const float *logits = llama_get_logits_ith(self->context, position);
            require(fwrite(logits, sizeof *logits, vocabulary, file) == vocabulary, "can't write",
                    path);
        }
        llama_batch_free(self->batch);
        llama_free(self->context);
    }
    require(fclose(file) == 0, "can't write", path);
}

int main(int count, char **words) {
    llama_backend_init();
    int options = count > 1 && strcmp(words[1], "system") == 0 ? 2 : 6;
    require(count >= options && count % 2 == 0, "each option needs", "one value");
    run self = {.loading = llama_model_default_params(), .running = llama_context_default_params()};
    for (int i = options; i < count; i += 2)
        set_option(&self, words[i], words[i + 1]);
    if (options == 2) {
        puts(llama_print_system_info());
        return 0;
    }
    self.sequences = atoi(words[4]);
    read_tokens(&self, words[3]);
    self.model = llama_model_load_from_file(words[2], self.loading);
    require(self.model, "can't load", words[2]);
    if (strcmp(words[1], "decode") == 0)
        time_decode(&self, atoi(words[5]));
    else
        write_logits(&self, words[5]);
    return 0;
}
