#include "app/server/routes/generate/reply.h"

#include "app/server/routes/generate/json_members.h"
#include "app/server/routes/generate/logprobs.h"
#include "app/server/routes/generate/rollout.h"
#include "app/server/routes/generate/versions.h"
#include "base/error.h"

typedef struct usage {
    size_t prompt, cached, output;
} usage;

static berth_status check_length(const buffer *out, const choice_delta *delta, berth_error *error) {
    if (delta_fits(delta, out->length))
        return BERTH_OK;
    *error = delta->job->write_error;
    return error->status;
}

/* When memory for results is refused, all the engine requests of the job are cancelled. The client
 * must get that error, and not choices that look aborted. */
static berth_status check_refusal(const job *self, berth_error *error) {
    if (!atomic_load(&self->refused))
        return BERTH_OK;
    *error = self->refusal;
    return error->status;
}

static berth_status write_object(buffer *out, const choice_delta *delta, berth_error *error) {
    buffer_append_text(out, "{");
    TRY(delta->job->format->write(out, delta, error));
    if (delta->job->format->id_key && !delta->job->streamed)
        member_versions(out, delta);
    buffer_append_text(out, "}");
    return BERTH_OK;
}

static berth_status write_choice(buffer *out, const choice_delta *delta, choice_writer *write,
                                 berth_error *error) {
    TRY(check_refusal(delta->job, error));
    if (delta->reply.status != BERTH_OK)
        return fail(error, delta->reply.status, "%s", delta->reply.message);
    TRY(write(out, delta, error));
    choice *written = delta->written;
    written->begun = true;
    written->ended = delta->last;
    written->tokens = delta->sample.token_count;
    written->text = delta->sample.text_length;
    if (delta->last) {
        buffer_free(&written->logprob_list);
        buffer_free(&written->top_list);
        reservation_subtract(&delta->job->kept, written->kept);
        written->kept = 0;
    }
    return check_length(out, delta, error);
}

static void open_choices(buffer *out, job *self) {
    const reply_format *format = self->format;
    buffer *head = &self->head;
    if (head->length == 0) {
        buffer_append_text(head, "{");
        member_text(head, format->id_key, self->tasks[0].id);
        if (format->object)
            member_text(head, "object", self->streamed ? format->chunk_object : format->object);
        member_count(head, "created", (size_t)self->created);
        member_text(head, "model", self->served->name);
        buffer_append_text(head, ",\"choices\":[");
    }
    out->failed |= head->failed;
    buffer_append(out, head->data, head->length);
}

static usage total_usage(job *self) {
    usage total = {0};
    for (const task *each = self->tasks; each < self->tasks + self->task_count; each++) {
        total.prompt += each->prompt.count;
        total.cached += delta_read(self, each, 0, 0).reply.cached_tokens;
        for (size_t i = 0; i < each->choice_count; i++)
            total.output += each->choices[i].tokens;
    }
    return total;
}

static void write_usage(buffer *out, usage used) {
    buffer_append_text(out, ",\"usage\":{");
    member_count(out, "prompt_tokens", used.prompt);
    member_count(out, "completion_tokens", used.output);
    member_count(out, "total_tokens", used.prompt + used.output);
    buffer_append_text(out, ",\"prompt_tokens_details\":{");
    member_count(out, "cached_tokens", used.cached);
    buffer_append_text(out, "}}");
}

/* The reply's own weight_version is that of its longest choice, which ran through the most steps.
 */
static choice_delta longest_choice(job *self) {
    const task *owner = self->tasks;
    size_t sample = 0;
    for (const task *each = self->tasks; each < self->tasks + self->task_count; each++) {
        for (size_t i = 0; i < each->choice_count; i++) {
            if (each->choices[i].tokens > owner->choices[sample].tokens) {
                owner = each;
                sample = i;
            }
        }
    }
    return delta_read(self, owner, sample, 0);
}

/* What stands beside the list of choices, and is taken from the first of them. */
static void close_choices(buffer *out, const choice_delta *first) {
    buffer_append_text(out, "]");
    if (first->job->format->prompt_beside_choices && first->first && first->index == 0)
        member_prompt(out, first);
    member_extension(out, first);
}

static berth_status write_reply(buffer *out, job *self, berth_error *error) {
    bool framed = self->format->id_key != NULL, listed = self->batch || self->choice_count > 1;
    choice_delta first = delta_read(self, self->tasks, 0, 0);
    /* Reserves the reply's least size first, so that one which can't fit fails before it is
     * written. */
    delta_fits(&first, self->least_reply_bytes);
    if (framed)
        open_choices(out, self);
    else if (listed)
        buffer_append_text(out, "[");
    size_t index = 0;
    for (const task *each = self->tasks; each < self->tasks + self->task_count; each++) {
        for (size_t i = 0; i < each->choice_count; i++) {
            choice_delta delta = delta_read(self, each, i, index++);
            emit_comma(out);
            TRY(write_choice(out, &delta, write_object, error));
        }
    }
    if (framed) {
        choice_delta longest = longest_choice(self);
        close_choices(out, &first);
        write_usage(out, total_usage(self));
        member_job_versions(out, &longest);
    }
    buffer_append_text(out, framed ? "}" : listed ? "]" : "");
    return check_length(out, &first, error);
}

static berth_status send_whole(http_request *request, void *state, berth_error *error) {
    buffer out = {0};
    berth_status status = write_reply(&out, state, error);
    if (status == BERTH_OK)
        http_reply(request, HTTP_OK, JSON_TYPE, &out);
    else
        buffer_free(&out);
    return status;
}

static berth_status write_data_event(buffer *events, const choice_delta *delta,
                                     berth_error *error) {
    bool framed = delta->job->format->id_key != NULL;
    buffer_append_text(events, "data: ");
    if (framed)
        open_choices(events, delta->job);
    berth_status status = write_choice(events, delta, write_object, error);
    if (status == BERTH_OK && framed) {
        close_choices(events, delta);
        if (delta->task->output.running_usage)
            write_usage(events, (usage){delta->task->prompt.count, delta->reply.cached_tokens,
                                        delta->sample.token_count});
        else if (delta->task->output.usage)
            member_text(events, "usage", NULL);
        member_versions(events, delta);
        status = check_length(events, delta, error);
    }
    buffer_append_text(events, framed ? "}\n\n" : "\n\n");
    return status;
}

static berth_status write_event(buffer *events, const choice_delta *delta, berth_error *error) {
    size_t start = events->length;
    choice_writer *named = delta->job->format->write_events;
    berth_status status =
        named ? write_choice(events, delta, named, error) : write_data_event(events, delta, error);
    if (status != BERTH_OK)
        buffer_truncate(events, start);
    return status;
}

/* A chat's first event holds only the role, since OpenAI's client counts twice whatever else is in
 * it. */
static berth_status write_role_event(buffer *events, choice_delta *delta, berth_error *error) {
    choice_delta empty = *delta;
    empty.sample.token_count = empty.sample.text_length = 0;
    empty.sample.finish = BERTH_UNFINISHED;
    empty.last = delta->first = false;
    return write_event(events, &empty, error);
}

static berth_status stream_task(job *self, task *owner, size_t index, buffer *events,
                                berth_error *error) {
    berth_reply reply = {.size = sizeof reply};
    berth_request_reply(owner->engine_request, &reply);
    /* Any choice's first event may need the prompt's logprobs, which come with the first sample. */
    if (reply.news == owner->seen_news ||
        (owner->scored && reply.scored_tokens == 0 && !reply.ended))
        return BERTH_OK;
    owner->seen_news = reply.news;
    for (size_t i = 0; i < owner->choice_count; i++) {
        if (owner->choices[i].ended)
            continue;
        choice_delta delta = delta_read(self, owner, i, index + i);
        if (!delta.last && delta.sample.token_count == delta.written->tokens)
            continue;
        if (delta.first && self->format->opens_with_role)
            TRY(write_role_event(events, &delta, error));
        TRY(write_event(events, &delta, error));
    }
    return BERTH_OK;
}

static berth_status send_events(http_request *request, void *state, bool last, buffer *events,
                                berth_error *error) {
    (void)request;
    job *self = state;
    size_t index = 0;
    for (task *each = self->tasks; each < self->tasks + self->task_count; each++) {
        TRY(stream_task(self, each, index, events, error));
        index += each->choice_count;
    }
    if (last && self->tasks[0].output.usage && !self->format->write_events) {
        choice_delta longest = longest_choice(self);
        buffer_append_text(events, "data: ");
        open_choices(events, self);
        buffer_append_text(events, "]");
        write_usage(events, total_usage(self));
        member_job_versions(events, &longest);
        buffer_append_text(events, "}\n\n");
    }
    return BERTH_OK;
}

static void complete_error(void *state, json_object *event) {
    const job *self = state;
    if (self->format->complete_error)
        self->format->complete_error(self, event);
}

static void release(void *state) {
    job_destroy(state);
}

berth_status reply_begin(http_request *request, const reply_format *format, size_t batch_size,
                         bool streamed, job **created, berth_error *error) {
    static const deferred_reply writer = {
        .reply = send_whole, .stream = send_events, .release = release};
    static const deferred_reply naming_writer = {.reply = send_whole,
                                                 .stream = send_events,
                                                 .complete_error = complete_error,
                                                 .release = release};
    TRY(job_create(request, format, batch_size, streamed, created, error));
    job *self = *created;
    http_defer(request, format->write_events ? &naming_writer : &writer, self, streamed);
    return reservation_add(&self->queued, sizeof *self + self->task_count * sizeof *self->tasks,
                           error);
}
