#include "fuzz.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/utf8.h"

void broken(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: %s is false\n", file, line, condition);
    abort();
}

bool is_utf8(const char *text, size_t length) {
    return utf8_valid_length(text, length) == length;
}

bool accepted(berth_status status, const berth_error *error) {
    if (status == BERTH_OK)
        return true;
    REQUIRE(status == BERTH_INVALID || status == BERTH_UNSUPPORTED || status == BERTH_NOT_FOUND);
    REQUIRE(error->status == status && error->message[0]);
    REQUIRE(is_utf8(error->message, strlen(error->message)));
    return false;
}

piece piece_of(const char *text) {
    return (piece){text, strlen(text)};
}

piece next_part(piece *rest) {
    const char *tab = memchr(rest->data, '\t', rest->length);
    piece part = {rest->data, tab ? (size_t)(tab - rest->data) : rest->length};
    size_t taken = part.length + (tab != NULL);
    *rest = (piece){rest->data + taken, rest->length - taken};
    return part;
}

static char folder[PATH_MAX];

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void) {
    nftw(folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_folder(void) {
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        REQUIRE(path_join(folder, parent ? parent : "/tmp", "berth-fuzz-XXXXXX", NULL) == BERTH_OK);
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    return folder;
}

void put_file(const char *name, piece contents) {
    char path[PATH_MAX];
    REQUIRE(path_join(path, scratch_folder(), name, NULL) == BERTH_OK);
    remove(path);
    if (contents.length == 0)
        return;
    FILE *file = fopen(path, "w");
    REQUIRE(file && fwrite(contents.data, contents.length, 1, file) == 1 && fclose(file) == 0);
}

berth_options small_options(void) {
    return (berth_options){.size = sizeof(berth_options),
                           .model = scratch_folder(),
                           .device = BERTH_CPU,
                           .threads = 1,
                           .max_total_tokens = 128,
                           .max_batch_tokens = 16,
                           .max_num_seqs = 4,
                           .dummy_weights = true};
}

void put_small_config(void) {
    put_file("config.json",
             piece_of("{\"model_type\": \"qwen3_moe\", \"vocab_size\": 32, \"hidden_size\": 8,"
                      " \"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"num_experts\": 4,"
                      " \"num_key_value_heads\": 1, \"num_experts_per_tok\": 2,"
                      " \"moe_intermediate_size\": 4, \"eos_token_id\": 0}"));
}
