#include "backend/gpu/kernels/launch_dispatch.h"

/* A programmatic dependent launch must come right after a kernel. */
static void follow_transfer(segment_launcher *self) {
    self->launches.overlaps = false;
}

static size_t copying_threads(record_shape shape) {
    return size_min(round_up(shape.row_bytes / VEC_BYTES, WARP), ROW_THREADS);
}

static activations output_rows(const dispatch_room *room, char *outputs) {
    return (activations){(float *)outputs, room->shape.row_bytes / sizeof(float)};
}

static send_job send_job_of(const dispatch_room *room, const dispatch_op *job, row_count rows) {
    return (send_job){.rows = rows.actual,
                      .choices = job->experts.choices,
                      .shape = room->shape,
                      .places = room->places,
                      .rank = (uint32_t)room->rank};
}

void launch_tally(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                  row_count rows, traffic *sizes) {
    send_job tally = send_job_of(room, job, rows);
    tally.sizes = sizes;
    tally.ahead = room->ahead;
    size_t pairs = divide_up(rows.most, DISPATCH_PARTS) * job->ranks;
    LAUNCH(&self->launches, KERNEL_tally, tally, DISPATCH_PARTS,
           size_min(round_up(pairs, WARP), ROW_THREADS), job->ranks * sizeof *sizes);
}

void launch_send(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                 row_count rows, bool is_fixed) {
    const experts_op *experts = &job->experts;
    send_job send = send_job_of(room, job, rows);
    send.records = is_fixed ? room->fixed_records : room->records;
    if (!is_fixed) {
        send.ahead = room->ahead;
        send.starts = room->starts;
        follow_transfer(self);
    }
    send.input = launch_narrow(self, experts->input, experts->norm, experts->up.columns, rows);
    LAUNCH(&self->launches, KERNEL_send, send, rows.most, copying_threads(room->shape),
           (1 + experts->per_token) * sizeof(uint32_t));
}

/* The rows that arrive take the place of those that were narrowed to be sent. */
void launch_arrival(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                    arrival came) {
    if (came.size.records == 0)
        return;
    arrival_job receive = {.records = came.records,
                           .shape = room->shape,
                           .outputs = came.size.outputs,
                           .narrow = self->room.narrow,
                           .choices = room->choices,
                           .rows = room->arrivals,
                           .expert_rows = room->expert_rows};
    receive.narrow.stride = room->shape.row_bytes / sizeof(uint16_t);
    follow_transfer(self);
    LAUNCH(&self->launches, KERNEL_receive, receive, came.size.records,
           copying_threads(room->shape), 0);

    experts_op experts = job->experts;
    experts.choices = room->choices;
    experts.per_token = 1;
    experts.inner = room->inner;
    experts.outputs = output_rows(room, came.outputs);
    launch_narrowed_experts(self, &experts, receive.narrow,
                            (row_count){room->arrivals, came.size.outputs}, came.usual_outputs);
}

void launch_return(segment_launcher *self, const dispatch_room *room, const dispatch_op *job,
                   row_count rows, bool is_fixed) {
    op step = {.kind = OP_COMBINE, .combine = job->combine};
    step.combine.outputs = output_rows(room, is_fixed ? room->fixed_outputs : room->returned);
    step.combine.places = room->places;
    follow_transfer(self);
    launch_op(self, &step, rows, NULL);
}
