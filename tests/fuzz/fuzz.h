/* What the fuzz targets share. Each file of targets/ is linked either with libFuzzer (guided.c), or
 * with a short seeded run that any compiler builds (seeded.c). */
#ifndef BERTH_TESTS_FUZZ_FUZZ_H
#define BERTH_TESTS_FUZZ_FUZZ_H

#include "berth.h"

typedef struct piece {
    const char *data;
    size_t length;
} piece;

/* A target defines this. It says whether the input was accepted, and aborts on a broken promise. */
bool try_input(piece input);

#define REQUIRE(condition) ((condition) ? (void)0 : broken(__FILE__, __LINE__, #condition))
_Noreturn void broken(const char *file, int line, const char *condition);

/* True for BERTH_OK. Anything else must be a refusal, with a message that is valid text. */
bool accepted(berth_status status, const berth_error *error);

bool is_utf8(const char *text, size_t length);
piece piece_of(const char *text);

/* Tabs divide an input into parts. Those past the last are empty. */
piece next_part(piece *rest);

/* A folder that lasts until the program ends. Empty contents remove the file. */
const char *scratch_folder(void);
void put_file(const char *name, piece contents);

/* For seeded weights and the config in the scratch folder, with little room. */
berth_options small_options(void);

/* Writes a Qwen3-MoE there: 2 layers, 4 experts, a width of 8, and 32 tokens. */
void put_small_config(void);

/* Changes one word, number or mark of the text, and returns the new length. Changes of single bytes
 * seldom leave JSON or a template well formed. */
size_t mutate_words(char *text, size_t length, size_t capacity, uint64_t seed);

#endif
