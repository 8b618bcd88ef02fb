/* The conformance tests of the GPU's kernels: each operation against the CPU's reference, and the
 * same bits from every kernel that can serve a row.
 *
 * Arguments name the parts to run, or else all run. --large adds the shapes of a real model. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "base/system.h"
#include "trial.h"

static const struct part {
    const char *name;
    void (*run)(trial *self);
} parts[] = {{"weights", try_weights},     {"linear", try_linear}, {"experts", try_experts},
             {"attention", try_attention}, {"rows", try_rows},     {"draws", try_draws},
             {"plans", try_plans}};

enum { WIDEST_MATRIX = 8192 };

/* Every set of the CPU's kernels gives the reference's bits, so the fastest stands for it. */
static int run_part(const struct part *chosen, bool large) {
    trial self = {.large = large, .queue = card_open()};
    berth_error error;
    if (cpu_backend(NULL, &self.cpu, &error) != BERTH_OK ||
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

/* A fault leaves a process's card useless, so each part has a process of its own. */
static bool passes(const struct part *chosen, bool large) {
    pid_t child = fork();
    if (child == 0)
        exit(run_part(chosen, large));
    int status = 1;
    if (child > 0 && waitpid(child, &status, 0) == child && status == 0)
        return true;
    printf("FAILED %s\n", chosen->name);
    return false;
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool large = false, any_named = false, named[COUNT_OF(parts)] = {false}, passed = true;
    for (int i = 1; i < count; i++) {
        size_t at = 0;
        while (at < COUNT_OF(parts) && strcmp(arguments[i], parts[at].name) != 0)
            at++;
        if (at < COUNT_OF(parts)) {
            any_named = named[at] = true;
        } else if (strcmp(arguments[i], "--large") == 0) {
            large = true;
        } else {
            fprintf(stderr, "%s is neither --large nor one of the parts:", arguments[i]);
            for (at = 0; at < COUNT_OF(parts); at++)
                fprintf(stderr, " %s", parts[at].name);
            fprintf(stderr, "\n");
            return 2;
        }
    }
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (named[i] || !any_named)
            passed &= passes(&parts[i], large);
    return !passed;
}
