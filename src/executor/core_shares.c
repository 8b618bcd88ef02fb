#include "executor/core_shares.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct cpu_place {
    int socket, core, cpu;
} cpu_place;

/* The number that the file starts with, or 0. */
static int topology_number(int cpu, const char *name) {
    char path[128], text[16] = "";
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/%s", cpu, name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return 0;
    ssize_t length = read(descriptor, text, sizeof text - 1);
    close(descriptor);
    return length > 0 ? (int)strtol(text, NULL, 10) : 0;
}

static int compare_places(const void *first, const void *second) {
    const cpu_place *a = first, *b = second;
    if (a->socket != b->socket)
        return a->socket - b->socket;
    return a->core != b->core ? a->core - b->core : a->cpu - b->cpu;
}

bool share_cores(size_t count, size_t least, cpu_set_t *shares) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        (size_t)CPU_COUNT(&allowed) / count < least)
        return false;
    /* Linux usually numbers every core's first thread before any core's second. */
    cpu_place places[CPU_SETSIZE];
    size_t found = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET((size_t)cpu, &allowed))
            places[found++] = (cpu_place){topology_number(cpu, "physical_package_id"),
                                          topology_number(cpu, "thread_siblings_list"), cpu};
    qsort(places, found, sizeof *places, compare_places);
    for (size_t rank = 0; rank < count; rank++) {
        CPU_ZERO(&shares[rank]);
        for (size_t i = rank * found / count; i < (rank + 1) * found / count; i++)
            CPU_SET((size_t)places[i].cpu, &shares[rank]);
    }
    return true;
}
