/* Usage: fuzz_TARGET SEEDS ROUNDS. Tries each line of SEEDS, and then mutations of them. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/random.h"
#include "base/sizes.h"
#include "fuzz.h"

enum { MOST_SEEDS = 64 };

static char input[16 * KIB];
static size_t length;

static void show_input(int signal) {
    (void)signal;
    (void)!write(STDERR_FILENO, input, length);
}

static bool try_mutation(piece seed, size_t changes, uint64_t bits) {
    REQUIRE(seed.length <= sizeof input);
    memcpy(input, seed.data, length = seed.length);
    for (size_t i = 0; i < changes; i++)
        length = mutate_words(input, length, sizeof input, random_at(bits, i));
    /* An exact copy, so that a sanitizer sees a read past its end. */
    char *exact = malloc(size_max(length, 1));
    REQUIRE(exact);
    bool taken = try_input((piece){memcpy(exact, input, length), length});
    free(exact);
    return taken;
}

int main(int count, char **words) {
    buffer lines = {0};
    REQUIRE(count == 3 && file_read_text(words[1], MIB, &lines, NULL) == BERTH_OK);
    signal(SIGABRT, show_input);
    piece seeds[MOST_SEEDS];
    size_t seed_count = 0, taken = 0, rounds = strtoul(words[2], NULL, 10);
    for (char *rest = lines.data, *line; (line = strtok_r(rest, "\n", &rest)); seed_count++) {
        REQUIRE(seed_count < MOST_SEEDS);
        seeds[seed_count] = piece_of(line);
        REQUIRE(try_mutation(seeds[seed_count], 0, 0));
    }
    REQUIRE(seed_count > 0);
    for (size_t round = 0; round < rounds; round++)
        taken += try_mutation(seeds[round % seed_count], 1 + random_at(1, round) % 3, round);
    printf("%zu of %zu mutations were accepted\n", taken, rounds);
    /* If nearly all were refused, what comes after parsing would have gone untested. */
    REQUIRE(taken >= rounds / 20 && taken < rounds);
    buffer_free(&lines);
    return 0;
}
