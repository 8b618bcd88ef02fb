#include "rig.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/file.h"

tripwire allocations = {.at = SIZE_MAX, .error = ENOMEM}, reads = {.at = SIZE_MAX, .error = EIO};

static bool refuse(tripwire *wire) {
    void (*always)(void) = wire->always;
    if (always)
        always();
    if (atomic_fetch_add(&wire->passed, 1) != atomic_load(&wire->at))
        return false;
    if (wire->instead)
        wire->instead();
    else
        errno = wire->error;
    return !wire->instead;
}

void arm(tripwire *wire, size_t index) {
    atomic_store(&wire->at, index);
    atomic_store(&wire->passed, 0);
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(wire, type, name, failure, when, parameters, ...)                                     \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        return (when) && refuse(&(wire)) ? (failure) : __real_##name(__VA_ARGS__);                 \
    }
WRAP(allocations, void *, malloc, NULL, true, (size_t size), size)
WRAP(allocations, void *, calloc, NULL, true, (size_t count, size_t size), count, size)
WRAP(allocations, void *, realloc, NULL, true, (void *old, size_t size), old, size)
WRAP(allocations, void *, reallocarray, NULL, true, (void *old, size_t count, size_t size), old,
     count, size)
WRAP(allocations, void *, aligned_alloc, NULL, true, (size_t alignment, size_t size), alignment,
     size)
WRAP(allocations, void *, mmap, MAP_FAILED, true,
     (void *at, size_t size, int access, int flags, int file, off_t offset), at, size, access,
     flags, file, offset)
WRAP(allocations, int, mprotect, -1, access != PROT_NONE, (void *at, size_t size, int access), at,
     size, access)
WRAP(allocations, char *, strdup, NULL, true, (const char *text), text)
WRAP(reads, ssize_t, pread, -1, true, (int file, void *to, size_t count, off_t offset), file, to,
     count, offset)
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

static char folder[] = "/tmp/berth-rig-XXXXXX", config_path[PATH_MAX];

berth_options options = {.size = sizeof options,
                         .model = folder,
                         .threads = 3,
                         .max_total_tokens = 96,
                         .max_batch_tokens = 16,
                         .redundant_experts = SLOTS - EXPERTS,
                         .dummy_weights = true};

int write_config(void **state) {
    (void)state;
    if (!mkdtemp(folder) || path_join(config_path, folder, "config.json", NULL) != BERTH_OK)
        return -1;
    FILE *file = fopen(config_path, "w");
    if (!file)
        return -1;
    fprintf(file,
            "{\"model_type\": \"qwen3_moe\", \"vocab_size\": 300, \"hidden_size\": 40,"
            " \"num_hidden_layers\": %d, \"num_attention_heads\": 4, \"num_experts\": %d,"
            " \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 24}",
            LAYERS, EXPERTS);
    return fclose(file);
}

int remove_config(void **state) {
    (void)state;
    return unlink(config_path) | rmdir(folder);
}

int start_ranks(void **state) {
    (void)state;
    options.tensor_parallel_size = RANKS;
    return 0;
}

int stop_ranks(void **state) {
    (void)state;
    options.tensor_parallel_size = 0;
    return 0;
}

berth_report report_of(berth_engine *engine) {
    berth_report report = {.size = sizeof report};
    berth_get_report(engine, &report);
    return report;
}
