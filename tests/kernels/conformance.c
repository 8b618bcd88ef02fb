/* Checks the reference kernels against sums in double, and every other set that this processor runs
 * against the reference, bit for bit, on seeded shapes. Prints each set's name and a hash of its
 * results, which must also be the same on every processor. */
#include "trial.h"

extern const kernel_set emulated_avx512_kernels, emulated_avx512_vnni_kernels,
    emulated_avx2_vnni_kernels, emulated_amx_kernels;

int main(void) {
    trial self = {.arena = aligned_alloc(64, ARENA_BYTES),
                  .workspace = aligned_alloc(64, kernels_workspace_bytes(MAX_COLUMNS)),
                  .sets = {&reference_kernels},
                  .set_count = 1};
    require(&self, self.arena && self.workspace, "the test", "out of memory");
    for (size_t i = 0; kernels_available(i) != &reference_kernels; i++) {
        const kernel_set *set = kernels_available(i);
        if (!set->rounds_inputs)
            self.sets[self.set_count++] = set;
        else if (kernels_enable(set))
            self.rounding[self.rounding_count++] = set;
        else
            fprintf(stderr, "%s is skipped, since the system does not allow it\n", set->name);
    }
#ifdef WITH_EMULATED_KERNELS
    self.rounding[self.rounding_count++] = &emulated_amx_kernels;
    self.sets[self.set_count++] = &emulated_avx512_kernels;
    self.sets[self.set_count++] = &emulated_avx512_vnni_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) /* for its float kernels */
        self.sets[self.set_count++] = &emulated_avx2_vnni_kernels;
#endif
    try_minifloats(&self);
    for (size_t round = 0; round < 12; round++, self.used = 0)
        try_quantizing_fp4(&self, round);
    for (size_t round = 0; round < 63; round++, self.used = 0)
        try_quantizing(&self, round);
    for (size_t round = 0; round < 336; round++, self.used = 0)
        try_matmul(&self, round, round < 308 ? 1 + round % 14 : pick(&self, 15, 50));
    for (size_t round = 0; round < 60; round++, self.used = 0)
        try_attention(&self, round);
    for (size_t round = 0; round < 32; round++, self.used = 0) {
        try_latent_attention(&self, round);
        try_absorb(&self, round);
        try_scores(&self, round);
        try_conv(&self, round);
        try_recurrence(&self, round);
    }
    for (size_t round = 0; round < 10; round++, self.used = 0)
        try_shared_prefixes(&self, round);
    for (size_t i = 0; i < self.rounding_count; i++)
        for (size_t round = 0; round < 18; round++, self.used = 0)
            try_rounding_set(&self, self.rounding[i], 1 + 2 * round);
    for (size_t set = 0; set < self.set_count; set++)
        printf("%s %016llx\n", self.sets[set]->name, (unsigned long long)self.hashes[set]);
    free(self.arena);
    free(self.workspace);
    return 0;
}
