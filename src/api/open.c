/* The public calls that open and close an engine, or size one without opening it. */
#include <stdlib.h>

#include "api/experts.h"
#include "api/trainer/channel.h"
#include "base/file.h"
#include "base/sized.h"
#include "engine/engine.h"
#include "executor/invitation.h"
#include "executor/local_ranks.h"
#include "model/config.h"
#include "worker/worker.h"

berth_status berth_inspect(const berth_options *options, berth_info *info, berth_error *error) {
    berth_options given;
    TRY(sized_read(&given, sizeof given, options, "berth_options", error));
    TRY(sized_check(info, "berth_info", error));
    engine_config config;
    berth_status status = engine_config_create(&config, &given, NULL, error);
    if (status == BERTH_OK)
        sized_write(info, &config.info, sizeof config.info);
    engine_config_destroy(&config);
    return status;
}

/* Reads the model's files, and checks them and the options before its memory is taken. `files` and
 * `tensors` are the caller's to release. */
static berth_status prepare(berth_engine *self, const berth_options *options, checkpoint *files,
                            weight_batch *tensors, berth_error *error) {
    engine_config *config = &self->config;
    TRY(engine_config_create(config, options, files, error));
    if (config->local_ranks == 1)
        TRY(ranks_check_role(&config->peers, true, error));
    if (options->placement)
        TRY(check_placement(config, options->placement, options->placement_count, error));
    TRY(worker_check_fit(config, error));
    TRY(channel_table_create(&self->channels, error));
    TRY(path_absolute(self->first_folder, options->model, error));
    if (!options->dummy_weights)
        TRY(weight_batch_check(tensors, &config->weights, files->tensors, files->count, true,
                               error));
    berth_status status = berth_tokenizer_open(options->model, &self->tokenizer, error);
    if (status == BERTH_OK)
        config_add_end_token(&config->model, tokenizer_end_token(self->tokenizer));
    return status == BERTH_NOT_FOUND ? BERTH_OK : status;
}

/* The first load is an update like any other. The first placement comes before it, and so changes
 * only the expert maps. */
static berth_status load(berth_engine *self, const int32_t *placement, const weight_batch *tensors,
                         berth_error *error) {
    command move = {.kind = COMMAND_MOVE, .move = {.target = placement, .first = true}};
    if (placement)
        TRY(mailbox_post_command(&self->mailbox, &move, error));
    berth_update first = {.size = sizeof first, .version = "default"};
    if (self->config.options.dummy_weights)
        return berth_update_load(self, &first, NULL, error);
    command cmd = {.kind = COMMAND_WRITE,
                   .write = {.call = first, .tensors = tensors, .folder = self->first_folder}};
    return mailbox_post_command(&self->mailbox, &cmd, error);
}

static berth_status start_with_local_ranks(berth_engine *self, berth_options options,
                                           berth_error *error) {
    TRY(local_ranks_start(&self->config, &self->local_ranks, error));
    /* A rank that is bound to its share of the cores would otherwise take a share of that. */
    options.threads = self->config.options.threads;
    /* Rank 0's threads inherit this one's binding. */
    const cpu_set_t *share = local_ranks_first_cores(self->local_ranks);
    cpu_set_t callers;
    bool is_bound = share && sched_getaffinity(0, sizeof callers, &callers) == 0 &&
                    sched_setaffinity(0, sizeof *share, share) == 0;
    berth_status status = engine_start(self, &options, error);
    if (is_bound)
        sched_setaffinity(0, sizeof callers, &callers);
    return status;
}

/* A job's hosts may have different processors, and all must give the same bits. So a default set
 * with bits of its own stays only if it is every rank's default. */
static berth_status agree_on_kernels(engine_config *config, const berth_options *options,
                                     berth_error *error) {
    if (config->peers.count == config->local_ranks || !kernels_are_auto(options->kernels) ||
        !config->device.rounds_inputs)
        return BERTH_OK;
    rank_link link = {.table = config->peers,
                      .seconds = config->options.rank_timeout_seconds * STARTUP_TIMEOUTS};
    bool all_agree = false;
    TRY(invitation_poll(&link, config->device.kernels, &all_agree, error));
    if (!all_agree)
        TRY(cpu_backend(PORTABLE_KERNELS, &config->device, error));
    config->info.kernels = config->device.kernels;
    return BERTH_OK;
}

static berth_status start(berth_engine *self, const berth_options *options, checkpoint *files,
                          weight_batch *tensors, berth_error *error) {
    TRY(prepare(self, options, files, tensors, error));
    TRY(agree_on_kernels(&self->config, options, error));
    TRY(self->config.local_ranks > 1 ? start_with_local_ranks(self, *options, error)
                                     : engine_start(self, options, error));
    berth_status status = load(self, options->placement, tensors, error);
    if (status != BERTH_OK)
        engine_stop(self);
    return status;
}

static void destroy(berth_engine *self) {
    local_ranks_stop(self->local_ranks);
    channel_table_destroy(self->channels);
    berth_tokenizer_close(self->tokenizer);
    engine_config_destroy(&self->config);
    free(self);
}

berth_status berth_open(const berth_options *options, berth_engine **engine, berth_error *error) {
    berth_options given;
    TRY(sized_read(&given, sizeof given, options, "berth_options", error));
    berth_engine *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "an engine");
    checkpoint files = {0};
    weight_batch tensors = {0};
    berth_status status = start(self, &given, &files, &tensors, error);
    weight_batch_free(&tensors);
    checkpoint_close(&files);
    if (status == BERTH_OK)
        *engine = self;
    else
        destroy(self);
    return status;
}

void berth_close(berth_engine *engine) {
    if (!engine)
        return;
    engine_stop(engine);
    destroy(engine);
}
