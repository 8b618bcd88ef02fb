/* Preloaded into a peer, this says how many tokens its model was fed and how many of them differed.
 * A benchmark that repeats one token reads too few experts, and one that ignores a failed step
 * times nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "ggml-backend.h"

enum { MOST_TOKENS = 1 << 20 };

typedef void tensor_setter(struct ggml_tensor *, const void *, size_t, size_t);

static tensor_setter *real_set;
static bool seen[MOST_TOKENS];
static size_t fed, distinct;

__attribute__((constructor)) static void find_real_set(void) {
    real_set = (tensor_setter *)dlsym(RTLD_NEXT, "ggml_backend_tensor_set");
}

/* The peers' calls to decode differ, but every step's tokens reach the graph through this one. */
void ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset,
                             size_t size) {
    const uint32_t *tokens = data;
    size_t count = strcmp(tensor->name, "inp_tokens") == 0 ? size / sizeof *tokens : 0;
    for (size_t i = 0; i < count; i++) {
        distinct += !seen[tokens[i] % MOST_TOKENS];
        seen[tokens[i] % MOST_TOKENS] = true;
    }
    fed += count;
    real_set(tensor, data, offset, size);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "\nspy: %zu tokens, %zu distinct\n", fed, distinct);
}
