/* A trainer's pickle, through every reader of one. No tensor that is taken lies outside its buffer.
 *
 * Seeds are lines of text, so "%" and two hexadecimal digits stand for a byte, and spaces for
 * nothing. Any other byte stands for itself. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "transport/shared_tensors.h"

static const gpu_uuid gpus[] = {{"aaaaaaaaaaaaaaaa"}, {"aaaaaaaaaaaaaaab"}};

static size_t decode(piece input, char *bytes) {
    size_t count = 0;
    for (const char *at = input.data, *end = at + input.length; at < end; at++) {
        if (*at == '%' && end - at > 2 && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            bytes[count++] = (char)strtoul((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else if (*at != ' ') {
            bytes[count++] = *at;
        }
    }
    return count;
}

static bool check_shared(shared_tensors *shared, berth_status status, const berth_error *error) {
    bool taken = accepted(status, error);
    for (size_t i = 0; taken && i < shared->copies.count; i++) {
        const tensor_source *copy = &shared->copies.tensors[i];
        const shared_buffer *holder = shared_holder(shared, i);
        REQUIRE(holder->rank < shared->ranks && copy->offset <= holder->memory.bytes &&
                copy->bytes <= holder->memory.bytes - copy->offset);
    }
    for (size_t i = 0; i < shared_buffer_count(shared); i++) {
        const char *file = shared_buffer_at(shared, i)->counter.file;
        REQUIRE(!file[0] || (strncmp(file, "/torch_", 7) == 0 && !strpbrk(file + 1, "/.")));
    }
    shared_tensors_free(shared);
    *shared = (shared_tensors){.gpus = gpus, .ranks = COUNT_OF(gpus)};
    return taken;
}

static bool is_prime_rl(const pickle_value *root) {
    manifest tensors = {0};
    buffer broadcasts = {0};
    berth_error error;
    bool taken = accepted(manifest_from_prime_rl(&tensors, root, &broadcasts, &error), &error);
    size_t listed = 0, sent = 0;
    for (size_t i = 0; i < tensors.count; i++)
        listed += tensors.tensors[i].bytes;
    for (size_t i = 0; i < broadcasts.length / sizeof(stream_span); i++)
        sent += ((const stream_span *)broadcasts.data)[i].bytes;
    REQUIRE(!taken || listed == sent);
    buffer_free(&broadcasts);
    manifest_free(&tensors);
    return taken;
}

static bool is_understood(const pickle_value *root) {
    manifest listed = {0};
    berth_error error;
    berth_sent_tensor one = {"w", "bfloat16", (size_t[]){2, 4}, 2};
    REQUIRE(manifest_add(&listed, &one, 1, &error) == BERTH_OK);
    shared_tensors shared = {.gpus = gpus, .ranks = COUNT_OF(gpus)};
    bool any = is_prime_rl(root);
    any |= check_shared(&shared, shared_read_sglang(&shared, root, 0, &error), &error);
    any |= check_shared(&shared, shared_read_by_gpu(&shared, root, &listed, &error), &error);
    any |= check_shared(&shared, shared_read_each(&shared, root, &listed, &error), &error);
    manifest_free(&listed);
    return any;
}

bool try_input(piece input) {
    char *bytes = malloc(input.length + 1);
    REQUIRE(bytes);
    size_t count = decode(input, bytes);
    /* An exact copy, so that a sanitizer sees a read past its end. */
    char *exact = malloc(size_max(count, 1));
    REQUIRE(exact);
    pickle read;
    berth_error error;
    bool taken = accepted(pickle_read(&read, memcpy(exact, bytes, count), count, &error), &error) &&
                 is_understood(read.root);
    pickle_free(&read);
    free(exact);
    free(bytes);
    return taken;
}
