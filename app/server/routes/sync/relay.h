/* Weights by gloo, which only PyTorch speaks. For each such group the server starts the Python
 * package's relay (python/berth/_gloo_relay.py). That joins in the name of every rank, and turns
 * each call's broadcasts into a safetensors stream, which is written as an upload. */
#ifndef BERTH_SERVER_ROUTES_SYNC_RELAY_H
#define BERTH_SERVER_ROUTES_SYNC_RELAY_H

#include <pthread.h>
#include <sys/types.h>

#include "app/server/state/service.h"
#include "base/json.h"

enum { MOST_RELAYS = 16 };

typedef struct relay {
    char name[BERTH_NAME_BYTES];
    pid_t process; /* 0 if the entry is free */
    int socket;
    bool is_held; /* by a call, which alone may close it */
    bool evicted; /* another call has cut the holder off */
} relay;

typedef struct relay_table {
    pthread_mutex_t lock;
    pthread_cond_t released;
    relay relays[MOST_RELAYS];
} relay_table;

/* These three are as berth_group_join, berth_group_leave and berth_update_receive. */
berth_status relay_join(relay_table *self, const service *served, const berth_group *group,
                        berth_error *error);
void relay_leave(relay_table *self, const char *name);
berth_status relay_receive(relay_table *self, const service *served, const berth_update *update,
                           const berth_broadcast *broadcast, berth_error *error);

bool relay_has_group(relay_table *self, const char *name);

#endif
