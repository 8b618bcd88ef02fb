/* The conformance tests of the GPU's kernels: each operation against the CPU's reference, and the
 * same bits from every kernel that can serve a row.
 *
 * A fault leaves a process's card useless, so a process runs one part. With no argument it lists
 * them. --large adds the shapes of a real model. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/backend.h"
#include "base/system.h"
#include "trial.h"

static const struct part {
    const char *name;
    void (*run)(trial *self);
} parts[] = {{"weights", try_weights},     {"linear", try_linear}, {"experts", try_experts},
             {"attention", try_attention}, {"latent", try_latent}, {"recurrent", try_recurrent},
             {"rows", try_rows},           {"draws", try_draws},   {"graphs", try_graphs},
             {"dispatch", try_dispatch}};

enum { WIDEST_MATRIX = 8192 };

/* Every set of the CPU's kernels gives the reference's bits, so the fastest stands for it. */
static int run_part(const struct part *chosen, bool large) {
    trial self = {.large = large, .queue = card_open()};
    berth_error error;
    if (cpu_backend(PORTABLE_KERNELS, &self.cpu, &error) != BERTH_OK ||
        pool_create(large ? usable_cores() : 1, self.cpu.workspace_bytes(WIDEST_MATRIX),
                    &self.threads, &error) != BERTH_OK) {
        printf("FAILED %s: %s\n", chosen->name, error.message);
        return 1;
    }
    chosen->run(&self);
    end_case(&self);
    pool_destroy(self.threads);
    printf("%s: %zu checks, %zu failed\n", chosen->name, self.checks, self.failures);
    return self.failures > 0;
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool large = count == 3 && strcmp(arguments[2], "--large") == 0;
    for (const struct part *each = parts; each < parts + COUNT_OF(parts); each++) {
        if (count == 1)
            puts(each->name);
        else if ((count == 2 || large) && strcmp(arguments[1], each->name) == 0)
            return run_part(each, large);
    }
    if (count > 1)
        fprintf(stderr, "usage: %s [PART [--large]]\n", arguments[0]);
    return count > 1 ? 2 : 0;
}
