/* A load or an update meets a fault at each of its allocations and reads in turn. It says so, and
 * never serves a mixture. Under the address sanitizer, this also shows that no failure leaks. */
#include "rig.h"

#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/sizes.h"

enum { SHARDS = 3, MOST_TENSORS = 64 };

typedef struct saved_model {
    berth_tensor tensors[MOST_TENSORS];
    char names[MOST_TENSORS][BERTH_NAME_BYTES];
    size_t count;
    buffer shards[SHARDS], index;
    uint64_t digest;
} saved_model;

static saved_model old, new;
static char root[] = "/tmp/berth-faults-XXXXXX";

static void put(const char *folder, const char *name, const buffer *content) {
    char path[PATH_MAX];
    assert_int_equal(path_join(path, folder, name, NULL), BERTH_OK);
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    assert_int_equal(write(file, content->data, content->length), content->length);
    /* Two saves within one tick of the clock would otherwise have the same time. */
    static time_t saves;
    assert_int_equal(futimens(file, (struct timespec[]){{.tv_sec = 1}, {.tv_sec = ++saves}}), 0);
    assert_int_equal(close(file), 0);
}

static void save(const saved_model *model, const char *folder) {
    mkdir(folder, 0700);
    put(folder, "model.safetensors.index.json", &model->index);
    for (size_t shard = 0; shard < SHARDS; shard++)
        put(folder, (char[]){(char)('0' + shard), '\0'}, &model->shards[shard]);
}

static void serialize(saved_model *model, size_t shard) {
    buffer header = {0}, data = {0}, *file = &model->shards[shard];
    for (size_t i = shard; i < model->count; i += SHARDS) {
        const berth_tensor *tensor = &model->tensors[i];
        buffer_format(&header, "%c\"%s\": {\"dtype\": \"F32\", \"shape\": ", i == shard ? '{' : ',',
                      tensor->name);
        for (size_t axis = 0; axis < tensor->rank; axis++)
            buffer_format(&header, "%c%zu", axis ? ',' : '[', tensor->shape[axis]);
        buffer_format(&header, "], \"data_offsets\": [%zu, %zu]}", data.length,
                      data.length + tensor->bytes);
        buffer_append(&data, tensor->data, tensor->bytes);
        buffer_format(&model->index, "%s\"%s\": \"%zu\"", i ? "," : "{\"weight_map\": {",
                      tensor->name, shard);
    }
    buffer_append_text(&header, "}");
    buffer_append(file, &(uint64_t){header.length}, sizeof(uint64_t));
    buffer_append(file, header.data, header.length);
    buffer_append(file, data.data, data.length);
    buffer_free(&header);
    buffer_free(&data);
}

static uint64_t digest_of(berth_engine *engine) {
    uint64_t digest = 0;
    assert_int_equal(berth_digest(engine, NULL, &digest, NULL), BERTH_OK);
    return digest;
}

/* The engine's weights, negated. It is left holding them. */
static void negate(berth_engine *engine, saved_model *model) {
    for (size_t i = 0; berth_tensor_name(engine, i, model->names[i]); model->count = ++i) {
        assert_true(i + 1 < MOST_TENSORS);
        berth_tensor *tensor = &model->tensors[i];
        tensor->size = sizeof *tensor;
        assert_int_equal(berth_tensor_describe(engine, model->names[i], tensor, NULL), BERTH_OK);
        float *values = malloc(tensor->bytes);
        assert_int_equal(
            berth_tensor_read(engine, model->names[i], BERTH_FLOAT32, values, tensor->bytes, NULL),
            BERTH_OK);
        for (size_t at = 0; at < tensor->bytes / sizeof *values; at++)
            values[at] = -values[at];
        tensor->name = model->names[i];
        tensor->data = values;
    }
    for (size_t shard = 0; shard < SHARDS; shard++)
        serialize(model, shard);
    buffer_append_text(&model->index, "}}");
    assert_int_equal(berth_update_tensors(engine, model->tensors, model->count, NULL, NULL),
                     BERTH_OK);
    model->digest = digest_of(engine);
}

static int save_models(void **state) {
    berth_engine *engine = NULL;
    options.dtype = BERTH_FLOAT32;
    if (write_config(state) || !mkdtemp(root) || chdir(root) || berth_open(&options, &engine, NULL))
        return -1;
    negate(engine, &old);
    negate(engine, &new);
    berth_close(engine);
    save(&old, "old");
    save(&new, "new");
    save(&old, options.model);
    options.dummy_weights = false;
    return 0;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk) {
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

static int remove_models(void **state) {
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) |
           nftw(options.model, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static berth_status status_for(const tripwire *wire) {
    return wire == &reads ? BERTH_IO : BERTH_NO_MEMORY;
}

/* Whether it tripped. */
static bool disarm(tripwire *wire) {
    bool tripped = atomic_load(&wire->passed) > atomic_load(&wire->at);
    arm(wire, SIZE_MAX);
    return tripped;
}

static void sweep_load(tripwire *wire) {
    for (size_t index = 0;; index++) {
        berth_engine *engine = NULL;
        arm(wire, index);
        berth_status status = berth_open(&options, &engine, NULL);
        if (!disarm(wire)) {
            assert_true(index > SHARDS && status == BERTH_OK && digest_of(engine) == old.digest);
            berth_close(engine);
            return;
        }
        assert_int_equal(status, status_for(wire));
    }
}

static void a_load_names_each_failed_allocation_and_read(void **state) {
    (void)state;
    sweep_load(&allocations);
    sweep_load(&reads);
}

typedef berth_status updater(berth_engine *engine);

static berth_status by_folder(berth_engine *engine) {
    return berth_update_folder(engine, "latest", "new", NULL);
}

static berth_status by_tensors(berth_engine *engine) {
    return berth_update_tensors(engine, new.tensors, new.count, "new", NULL);
}

/* Goes on after a failure, as a careless client would. */
static berth_status by_uploads(berth_engine *engine) {
    berth_status first = berth_update_begin(engine, NULL);
    for (const buffer *file = new.shards; file < new.shards + SHARDS; file++) {
        berth_upload *upload = NULL;
        berth_status status = berth_upload_open(engine, file->length, NULL, &upload, NULL);
        if (status == BERTH_OK) {
            berth_upload_write(upload, file->data, file->length, NULL);
            status = berth_upload_finish(upload, NULL, NULL);
            berth_upload_close(upload);
        }
        first = first ? first : status;
    }
    berth_status status = berth_update_finish(engine, "new", NULL);
    assert_int_equal(status == BERTH_OK, first == BERTH_OK);
    return first;
}

static void point_latest_at(const char *folder) {
    assert_int_equal(symlink(folder, "link") | rename("link", "latest"), 0);
}

/* Returns how many of the faults left tensors missing. `prepare` comes before each attempt. */
static size_t sweep_update(tripwire *wire, updater *update, void (*prepare)(void)) {
    berth_engine *engine = NULL;
    assert_int_equal(berth_open(&options, &engine, NULL), BERTH_OK);
    size_t failures = 0, incomplete = 0;
    for (size_t index = 0;; index++) {
        assert_int_equal(berth_update_folder(engine, "old", "old", NULL), BERTH_OK);
        prepare();
        arm(wire, index);
        berth_status status = update(engine);
        if (!disarm(wire)) {
            assert_true(status == BERTH_OK && digest_of(engine) == new.digest);
            break;
        }
        if (wire->instead && status == BERTH_OK) {
            assert_true(digest_of(engine) == new.digest || digest_of(engine) == old.digest);
            continue;
        }
        failures++;
        assert_true(wire->instead || status == status_for(wire));
        berth_report report = report_of(engine);
        assert_string_equal(report.weight_version, "old");
        if (report.state == BERTH_STATE_INCOMPLETE)
            incomplete++;
        else
            assert_true(report.state == BERTH_STATE_SERVING && digest_of(engine) == old.digest);
    }
    berth_close(engine);
    assert_true(failures > 0);
    return incomplete;
}

static void prepare_new(void) {
    point_latest_at("new");
}

static void an_update_survives_each_failed_allocation(void **state) {
    (void)state;
    sweep_update(&allocations, by_folder, prepare_new);
    sweep_update(&allocations, by_tensors, prepare_new);
    sweep_update(&allocations, by_uploads, prepare_new);
}

static void an_update_survives_each_failed_read(void **state) {
    (void)state;
    assert_true(sweep_update(&reads, by_folder, prepare_new) > 0);
}

static void repoint(void) {
    point_latest_at("old");
}

static void a_link_that_is_repointed_at_any_read_mixes_nothing(void **state) {
    (void)state;
    reads.instead = repoint;
    assert_int_equal(sweep_update(&reads, by_folder, prepare_new), 0);
    reads.instead = NULL;
}

static void prepare_copy(void) {
    save(&new, "copy");
    point_latest_at("copy");
}

static void overwrite(void) {
    save(&old, "copy");
}

static void files_that_are_overwritten_at_any_read_mix_nothing(void **state) {
    (void)state;
    reads.instead = overwrite;
    assert_true(sweep_update(&reads, by_folder, prepare_copy) > 0);
    reads.instead = NULL;
}

static sem_t disk_returns, rank_has_ended;
static pthread_key_t ending;

static void post(void *semaphore) {
    sem_post(semaphore);
}

static void hang_rank_2(void) {
    char name[16];
    pthread_getname_np(pthread_self(), name, sizeof name);
    if (strcmp(name, "berth-rank-2") != 0)
        return;
    pthread_setspecific(ending, &rank_has_ended);
    sem_wait(&disk_returns);
}

static void a_rank_that_hangs_in_a_read_holds_up_neither_the_update_nor_the_close(void **state) {
    (void)state;
    berth_options hasty = options;
    hasty.tensor_parallel_size = RANKS;
    hasty.threads = 1;
    hasty.rank_timeout_seconds = 0.5;
    berth_engine *engine = NULL;
    berth_error error;
    assert_int_equal(sem_init(&disk_returns, 0, 0) | sem_init(&rank_has_ended, 0, 0), 0);
    assert_int_equal(pthread_key_create(&ending, post), 0);
    assert_int_equal(berth_open(&hasty, &engine, NULL), BERTH_OK);
    reads.always = hang_rank_2;
    assert_int_equal(berth_update_folder(engine, "new", "new", &error), BERTH_RANK_LOST);
    assert_non_null(strstr(error.message, "rank 2 has been silent for 0.5 s"));
    berth_close(engine);

    /* It goes on after its engine is gone, and frees what it holds. */
    reads.always = (void (*)(void))NULL;
    assert_int_equal(sem_trywait(&rank_has_ended), -1);
    sem_post(&disk_returns);
    sem_wait(&rank_has_ended);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ALONE_AND_ON_RANKS(a_load_names_each_failed_allocation_and_read),
        ALONE_AND_ON_RANKS(an_update_survives_each_failed_allocation),
        ALONE_AND_ON_RANKS(an_update_survives_each_failed_read),
        ALONE_AND_ON_RANKS(a_link_that_is_repointed_at_any_read_mixes_nothing),
        ALONE_AND_ON_RANKS(files_that_are_overwritten_at_any_read_mix_nothing),
        cmocka_unit_test(a_rank_that_hangs_in_a_read_holds_up_neither_the_update_nor_the_close),
    };
    return cmocka_run_group_tests(tests, save_models, remove_models);
}
