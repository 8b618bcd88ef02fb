#include "executor/invitation.h"

#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/file.h"

berth_status config_fingerprint(const engine_config *config, const char *folder,
                                uint64_t *fingerprint, berth_error *error) {
    char path[PATH_MAX];
    buffer text = {0};
    TRY(path_join(path, folder, "config.json", error));
    TRY(file_read_text(path, 64 * MIB, &text, error));
    *fingerprint = XXH3_64bits_withSeed(text.data, text.length, layout_digest(&config->weights));
    buffer_free(&text);
    return BERTH_OK;
}

/* Left to itself, another processor might choose a set with other bits than rank 0's. */
static const char *kernels_for_all(const engine_config *config, const char *asked) {
    if (!kernels_are_auto(asked))
        return asked;
    bool is_portable = config->device.kind == BERTH_CPU && !config->device.rounds_inputs;
    return is_portable ? PORTABLE_KERNELS : config->device.kernels;
}

berth_status invitation_fill(invitation *self, const engine_config *config,
                             const berth_options *options, berth_error *error) {
    *self = (invitation){.options = *options};
    /* Rank 0 schedules every rank's pages, and their defaults depend on its free memory. */
    self->options.max_total_tokens = config->options.max_total_tokens;
    self->options.max_mamba_cache_size = config->options.max_mamba_cache_size;
    TRY(path_absolute(self->model, options->model, error));
    snprintf(self->kernels, sizeof self->kernels, "%s", kernels_for_all(config, options->kernels));
    snprintf(self->hf_overrides, sizeof self->hf_overrides, "%s", config->model.overrides);
    memcpy(self->ignored, config->model.tensors.ignored, sizeof self->ignored);
    return config_fingerprint(config, self->model, &self->fingerprint, error);
}

berth_status invitation_send(invitation *self, const rank_link *link, berth_transfer *room,
                             berth_error *error) {
    snprintf(self->release, sizeof self->release, "%s", berth_version());
    for (size_t rank = 1; rank < link->table.count; rank++)
        room[rank - 1] = (berth_transfer){rank, self, sizeof *self};
    return link_exchange(link, room, link->table.count - 1, NULL, 0, error);
}

berth_status invitation_poll(const rank_link *link, const char *kernels, bool *all_agree,
                             berth_error *error) {
    invitation poll = {.is_poll = true};
    snprintf(poll.kernels, sizeof poll.kernels, "%s", kernels);
    berth_transfer room[BERTH_MAX_RANKS];
    uint8_t answers[BERTH_MAX_RANKS] = {0};
    size_t others = link->table.count - 1;
    TRY(invitation_send(&poll, link, room, error));
    for (size_t i = 0; i < others; i++)
        room[i] = (berth_transfer){i + 1, &answers[i], 1};
    TRY(link_exchange(link, NULL, 0, room, others, error));
    *all_agree = !memchr(answers, 0, others);
    return BERTH_OK;
}

berth_status invitation_answer_poll(const invitation *self, const rank_link *link,
                                    berth_error *error) {
    backend own;
    TRY(cpu_backend(NULL, &own, error));
    uint8_t agrees = strcmp(own.kernels, self->kernels) == 0;
    return link_exchange(link, &(berth_transfer){0, &agrees, 1}, 1, NULL, 0, error);
}
