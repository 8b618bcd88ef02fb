#include "app/cli/bench/bench.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void bench_print(const bench *self, const char *label, const char *format, ...) {
    if (self->reply)
        return;
    va_list values;
    va_start(values, format);
    printf("%-22s", label);
    vprintf(format, values);
    va_end(values);
    putchar('\n');
    fflush(stdout);
}

berth_status bench_limit(bench *self, limit kind, double *rate, berth_error *error) {
    if (self->info.device == BERTH_CPU)
        return limits_measure(&self->machine, kind, rate, error);
    berth_limit own = kind == LIMIT_READ   ? BERTH_READ_BANDWIDTH
                      : kind == LIMIT_COPY ? BERTH_HOST_BANDWIDTH
                                           : BERTH_MATRIX_PEAK;
    return berth_measure_gpu(self->engine, own, rate, error);
}

double bench_median(const bench *self, double *values) {
    return median_of(values, self->settings->repeats);
}
