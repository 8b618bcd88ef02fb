/* What the benchmark asks of the CUDA driver: event timing, the card's name and the kernels'
 * register counts. */
#include <stdlib.h>

#include <cuda.h>

#include "backend/gpu/vendor/driver.h"
#include "base/error.h"
#include "bench/kernels/kernels.h"

#define FURTHER_CALLS(X) X(cuDeviceGetName) X(cuFuncGetAttribute) X(cuEventElapsedTime)
#define AS_FIELD(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

struct instruments {
    FURTHER_CALLS(AS_FIELD)
    gpu *card;
    gpu_event *start, *end;
    char name[128];
};

#define QUOTED(name) #name
#define LOOK_UP(name) found &= look_up(card->library, QUOTED(name), (void *)&self->name);

/* As DO, for the calls above. */
#define ASK(self, name, ...)                                                                       \
    driver_check((self)->card, #name, WITHIN((self)->card, (self)->name(__VA_ARGS__)))

berth_status instruments_open(gpu *card, instruments **opened, berth_error *error) {
    instruments *self = *opened = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error, "the instruments");
    self->card = card;
    bool found = true;
    FURTHER_CALLS(LOOK_UP)
    if (!found)
        return fail(error, BERTH_UNSUPPORTED, "the driver lacks a call that timing needs");
    if (ASK(self, cuDeviceGetName, self->name, sizeof self->name, card->device) &&
        DO(card, create_event, &self->start, CU_EVENT_DEFAULT))
        INSIST(card, create_event, &self->end, CU_EVENT_DEFAULT);
    return vendor_health(card, error);
}

void instruments_close(instruments *self) {
    if (!self)
        return;
    vendor_destroy_event(self->card, self->start);
    vendor_destroy_event(self->card, self->end);
    free(self);
}

const char *card_name(const instruments *self) {
    return self->name;
}

size_t kernel_registers(const instruments *self, size_t kernel) {
    int count = 0;
    ASK(self, cuFuncGetAttribute, &count, CU_FUNC_ATTRIBUTE_NUM_REGS, self->card->kernels[kernel]);
    return (size_t)count;
}

double graph_seconds(const instruments *self, gpu_stream *stream, gpu_graph *graph) {
    vendor_record_event(self->card, stream, self->start);
    vendor_run_graph(self->card, stream, graph);
    vendor_record_event(self->card, stream, self->end);
    vendor_await_event(self->card, self->end);
    float milliseconds = 0;
    if (!self->card->lost)
        ASK(self, cuEventElapsedTime, &milliseconds, (CUevent)self->start, (CUevent)self->end);
    return milliseconds * 1e-3;
}
