/* Starting and closing an engine, and the public calls about requests and sleep. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/sized.h"
#include "base/system.h"
#include "checkpoint/folder.h"
#include "engine/engine.h"

berth_status berth_inspect(const berth_options *options, berth_info *info, berth_error *error) {
    berth_options given;
    TRY(sized_read(&given, sizeof given, options, "berth_options", error));
    TRY(sized_check(info, "berth_info", error));
    blueprint design;
    berth_status status = blueprint_create(&design, &given, NULL, error);
    if (status == BERTH_OK)
        sized_write(info, &design.info, sizeof design.info);
    blueprint_destroy(&design);
    return status;
}

static void destroy(berth_engine *self) {
    team_destroy(&self->ranks);
    balancer_destroy(&self->balance);
    ledger_destroy(&self->validity);
    fleet_destroy(&self->lines);
    free(self->step_memory);
    berth_tokenizer_close(self->tokenizer);
    blueprint_destroy(&self->design);
    pthread_cond_destroy(&self->mail.answered);
    pthread_cond_destroy(&self->mail.posted);
    pthread_mutex_destroy(&self->mail.lock);
    free(self);
}

/* All that can be refused is checked before the model's memory is touched. `files` and `tensors`
 * are the caller's to release. */
static berth_status prepare(berth_engine *self, const berth_options *options, checkpoint *files,
                            parcel *tensors, berth_error *error) {
    blueprint *design = &self->design;
    TRY(blueprint_create(design, options, files, error));
    TRY(ranks_check_role(&design->peers, true, error));
    if (options->placement)
        TRY(check_placement(design, options->placement, options->placement_count, error));
    TRY(worker_check_fit(design, error));
    TRY(options->dummy_weights
            ? parcel_dummy(tensors, &design->weights, error)
            : parcel_check(tensors, &design->weights, files->tensors, files->count, true, error));
    berth_status status = berth_tokenizer_open(options->model, &self->tokenizer, error);
    if (status == BERTH_OK)
        config_add_end_token(&design->config, tokenizer_end_token(self->tokenizer));
    else if (status != BERTH_NOT_FOUND)
        return status;
    TRY(fleet_create(&self->lines, design->peers.count, design->limits, design->page_count,
                     !options->no_prefix_cache, error));
    self->step_memory = malloc(design->scratch.batch_bytes);
    if (!self->step_memory)
        return fail_memory(error, "a batch");
    self->step = batch_in(self->step_memory, &design->scratch);
    TRY(ledger_create(&self->validity, &design->weights, error));
    TRY(balancer_create(self, error));
    TRY(team_create(&self->ranks, design, options, error));
    if (self->ranks.own.device.transport)
        design->info.transport = self->ranks.own.device.transport;
    return BERTH_OK;
}

/* The first load is an update like any other. The first placement comes before it, and so changes
 * only maps. */
static berth_status start(berth_engine *self, const int32_t *placement, const parcel *tensors,
                          const char *folder, berth_error *error) {
    if (!start_thread(&self->decider, engine_decide, self)) {
        destroy(self);
        return fail(error, BERTH_NO_MEMORY, "can't start the engine's thread");
    }
    command load = {.kind = COMMAND_WRITE,
                    .write = {.tensors = tensors, .version = "default", .folder = folder}};
    command place = {.kind = COMMAND_MOVE, .move = {.target = placement, .first = true}};
    berth_status status = placement ? engine_post_command(self, &place, error) : BERTH_OK;
    if (status == BERTH_OK)
        status = engine_post_command(self, &load, error);
    if (status != BERTH_OK)
        berth_close(self);
    return status;
}

berth_status berth_open(const berth_options *options, berth_engine **engine, berth_error *error) {
    berth_options given;
    TRY(sized_read(&given, sizeof given, options, "berth_options", error));
    berth_engine *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "an engine");
    pthread_mutex_init(&self->mail.lock, NULL);
    condition_init(&self->mail.posted);
    condition_init(&self->mail.answered);
    checkpoint files = {0};
    parcel tensors = {0};
    berth_status status = prepare(self, &given, &files, &tensors, error);
    char folder[PATH_MAX] = "";
    if (status == BERTH_OK && !given.dummy_weights)
        status = path_absolute(folder, given.model, error);
    if (status == BERTH_OK)
        status = start(self, given.placement, &tensors, folder, error);
    else
        destroy(self);
    parcel_free(&tensors);
    checkpoint_close(&files);
    if (status == BERTH_OK)
        *engine = self;
    return status;
}

void berth_close(berth_engine *engine) {
    if (!engine)
        return;
    pthread_mutex_lock(&engine->mail.lock);
    engine->mail.closing = engine->mail.has_mail = true;
    pthread_cond_signal(&engine->mail.posted);
    pthread_mutex_unlock(&engine->mail.lock);
    pthread_join(engine->decider, NULL);
    destroy(engine);
}

void berth_get_info(const berth_engine *engine, berth_info *info) {
    sized_write(info, &engine->design.info, sizeof engine->design.info);
}

const berth_tokenizer *berth_get_tokenizer(const berth_engine *engine) {
    return engine->tokenizer;
}

void berth_get_report(berth_engine *engine, berth_report *report) {
    pthread_mutex_lock(&engine->mail.lock);
    sized_write(report, &engine->mail.report, sizeof engine->mail.report);
    pthread_mutex_unlock(&engine->mail.lock);
}

berth_status berth_get_rank_reports(berth_engine *engine, size_t first, size_t count,
                                    berth_rank_report *reports, berth_error *error) {
    TRY(sized_check(reports, "berth_rank_report", error));
    size_t ranks = engine->design.peers.count;
    if (first > ranks || count > ranks - first)
        return fail(error, BERTH_INVALID, "%zu reports were asked for from rank %zu on, among %zu",
                    count, first, ranks);
    command order = {.kind = COMMAND_GET_RANKS,
                     .table = {.data = reports, .first = first, .count = count}};
    return engine_post_command(engine, &order, error);
}

berth_status berth_measure_gpu(berth_engine *engine, berth_limit limit, double *rate,
                               berth_error *error) {
    if ((unsigned)limit > BERTH_HOST_BANDWIDTH)
        return fail(error, BERTH_INVALID, "limit is %d, which is not a berth_limit", (int)limit);
    if (!engine->design.device.measure)
        return fail(error, BERTH_UNSUPPORTED,
                    "the engine runs on the CPU, and has no GPU to measure");
    command order = {.kind = COMMAND_MEASURE, .measure = {limit, rate}};
    return engine_post_command(engine, &order, error);
}

berth_status berth_submit(berth_engine *engine, const int32_t *prompt, size_t count,
                          const berth_sampling *sampling, berth_request **request,
                          berth_error *error) {
    berth_request *created = NULL;
    TRY(request_create(&engine->design, engine->tokenizer, prompt, count, sampling, &created,
                       error));
    berth_status status = engine_post_request(engine, created, error);
    if (status == BERTH_OK)
        *request = created;
    else
        request_let_go(created);
    return status;
}

enum { ALL_TAGS = BERTH_WEIGHTS | BERTH_KV_CACHE };

static berth_status post_halt(berth_engine *engine, command_kind kind, berth_pause_mode mode,
                              unsigned tags, unsigned kept, berth_error *error) {
    if ((unsigned)mode > BERTH_RETRACT)
        return fail(error, BERTH_INVALID, "mode is %d, which is not a berth_pause_mode", (int)mode);
    if (tags > ALL_TAGS)
        return fail(error, BERTH_INVALID,
                    "tags is %u, but only BERTH_WEIGHTS and BERTH_KV_CACHE exist", tags);
    tags = tags ? tags : ALL_TAGS;
    command order = {.kind = kind, .halt = {mode, tags, .dropped = tags & ~kept}};
    return engine_post_command(engine, &order, error);
}

berth_status berth_pause(berth_engine *engine, berth_pause_mode mode, berth_error *error) {
    return post_halt(engine, COMMAND_PAUSE, mode, 0, 0, error);
}

berth_status berth_resume(berth_engine *engine, berth_error *error) {
    return engine_post_command(engine, &(command){.kind = COMMAND_RESUME}, error);
}

berth_status berth_sleep(berth_engine *engine, int level, berth_pause_mode mode,
                         berth_error *error) {
    if (level != 1 && level != 2)
        return fail(error, BERTH_INVALID, "the sleep level is %d, but must be 1 or 2", level);
    return post_halt(engine, COMMAND_SLEEP, mode, ALL_TAGS, level == 1 ? BERTH_WEIGHTS : 0, error);
}

berth_status berth_release(berth_engine *engine, unsigned tags, berth_pause_mode mode,
                           berth_error *error) {
    if (tags == 0)
        return fail(error, BERTH_INVALID, "tags is 0, but must name what to release");
    return post_halt(engine, COMMAND_SLEEP, mode, tags, 0, error);
}

berth_status berth_wake(berth_engine *engine, unsigned tags, berth_error *error) {
    return post_halt(engine, COMMAND_WAKE, BERTH_KEEP, tags, 0, error);
}

berth_status berth_abort_all(berth_engine *engine, size_t *count, berth_error *error) {
    command order = {.kind = COMMAND_ABORT};
    TRY(engine_post_command(engine, &order, error));
    if (count)
        *count = order.count;
    return BERTH_OK;
}

berth_status berth_flush_cache(berth_engine *engine, berth_error *error) {
    return engine_post_command(engine, &(command){.kind = COMMAND_FLUSH}, error);
}

berth_status berth_retract(berth_engine *engine, berth_error *error) {
    return engine_post_command(engine, &(command){.kind = COMMAND_RETRACT}, error);
}
