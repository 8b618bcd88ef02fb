/* The host's side of sampling on the GPU. It is queued right behind the step, so the host waits
 * once for both, and the next step right behind it (overlap scheduling), so the GPU does not wait
 * for the host.
 *
 * A stream's two staging buffers are laid out alike: the jobs, the lists that they read, their
 * results, and last their masks, of which only the part that is used comes back. */
#include <string.h>

#include "backend/gpu/device.h"
#include "base/token_bits.h"

typedef struct extent {
    size_t jobs, lists, results, masks;
} extent;

static size_t total_of(extent bytes) {
    return round_up(bytes.jobs, 64) + bytes.lists + bytes.results + bytes.masks;
}

static size_t history_bytes(const sampling_job *self) {
    return self->history ? self->length * sizeof *self->history : 0;
}

static size_t allowed_bytes(const sampling_job *self, size_t vocabulary) {
    return self->allowed ? token_bits_bytes(vocabulary) : 0;
}

static extent with_job(extent bytes, const sampling_job *added, size_t vocabulary) {
    const berth_sampling *params = &added->params;
    bytes.jobs += sizeof *added;
    carve(&bytes.lists, params->logit_bias_count * sizeof *params->logit_bias);
    carve(&bytes.lists, params->stop_token_count * sizeof *params->stop_tokens);
    carve(&bytes.lists, params->logprob_token_count * sizeof *params->logprob_tokens);
    carve(&bytes.lists, history_bytes(added));
    carve(&bytes.lists, allowed_bytes(added, vocabulary));
    carve(&bytes.results, sizeof *added->result);
    carve(&bytes.results, params->top_logprobs * sizeof *added->top);
    carve(&bytes.masks, mask_capacity(params, vocabulary) * sizeof *added->mask);
    return bytes;
}

static void *stage_list(staged_stream *stream, size_t *next, const void *list, size_t bytes) {
    if (bytes == 0)
        return NULL;
    size_t at = carve(next, bytes);
    memcpy(stream->host + at, list, bytes);
    return stream->device + at;
}

/* The same job, with the device's addresses. `next` holds offsets. */
static sampling_job stage_job(staged_stream *stream, extent *next, sampling_job staged,
                              size_t vocabulary) {
    berth_sampling *params = &staged.params;
    params->logit_bias = stage_list(stream, &next->lists, params->logit_bias,
                                    params->logit_bias_count * sizeof *params->logit_bias);
    params->stop_tokens = stage_list(stream, &next->lists, params->stop_tokens,
                                     params->stop_token_count * sizeof *params->stop_tokens);
    params->logprob_tokens =
        stage_list(stream, &next->lists, params->logprob_tokens,
                   params->logprob_token_count * sizeof *params->logprob_tokens);
    staged.history = stage_list(stream, &next->lists, staged.history, history_bytes(&staged));
    staged.allowed =
        stage_list(stream, &next->lists, staged.allowed, allowed_bytes(&staged, vocabulary));
    staged.result = (void *)(stream->device + carve(&next->results, sizeof *staged.result));
    staged.top =
        (void *)(stream->device + carve(&next->results, params->top_logprobs * sizeof *staged.top));
    if (staged.mask)
        staged.mask =
            (void *)(stream->device +
                     carve(&next->masks, mask_capacity(params, vocabulary) * sizeof *staged.mask));
    return staged;
}

static void *on_host(const staged_stream *stream, const void *address) {
    return stream->host + ((const char *)address - stream->device);
}

static void run_some(staged_stream *stream, const sampling_job *jobs, size_t count, extent bytes,
                     size_t vocabulary, void *workspace, gpu_graph *behind) {
    device_state *state = stream->owner;
    size_t lists = round_up(bytes.jobs, 64), results = lists + bytes.lists;
    extent next = {0, lists, results, results + bytes.results};
    sampling_job *staged = (sampling_job *)stream->host;
    for (size_t i = 0; i < count; i++)
        staged[i] = stage_job(stream, &next, jobs[i], vocabulary);
    staged_stream *step = main_stream(state);
    vendor_copy(state->card, step->handle, stream->device, stream->host, results);
    gpu_launch_sampler(&step->queue, (const sampling_job *)stream->device, jobs, count, vocabulary,
                       workspace);
    vendor_copy(state->card, step->handle, stream->host + results, stream->device + results,
                bytes.results);
    main_catch_up(state, behind);

    bool lost = vendor_health(state->card, NULL) != BERTH_OK, has_masks = false;
    for (size_t i = 0; i < count; i++) {
        const sampling_result *given = on_host(stream, staged[i].result);
        sampling_result result = *jobs[i].result =
            !lost && given->valid ? *given : (sampling_result){0};
        memcpy(jobs[i].top, on_host(stream, staged[i].top),
               jobs[i].params.top_logprobs * sizeof *jobs[i].top);
        if (result.mask_count > 0)
            vendor_copy(state->card, stream->handle, on_host(stream, staged[i].mask),
                        staged[i].mask, result.mask_count * sizeof *staged[i].mask);
        has_masks |= result.mask_count > 0;
    }
    if (has_masks)
        stream_wait(stream);
    for (size_t i = 0; i < count; i++)
        if (jobs[i].result->mask_count > 0)
            memcpy(jobs[i].mask, on_host(stream, staged[i].mask),
                   jobs[i].result->mask_count * sizeof *jobs[i].mask);
}

void run_sampler(device_state *self, const sampling_job *jobs, size_t count, size_t vocabulary,
                 void *workspace, gpu_graph *behind) {
    if (count == 0) {
        main_catch_up(self, behind);
        return;
    }
    staged_stream *stream = stream_borrow(self);
    for (size_t first = 0, end; first < count; first = end) {
        extent bytes = with_job((extent){0}, &jobs[first], vocabulary);
        for (end = first + 1; end < count; end++) {
            extent more = with_job(bytes, &jobs[end], vocabulary);
            if (total_of(more) > self->staging_bytes)
                break;
            bytes = more;
        }
        run_some(stream, jobs + first, end - first, bytes, vocabulary, workspace,
                 end == count ? behind : NULL);
    }
    stream_return(stream);
}
