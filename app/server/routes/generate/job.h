/* One generation request: its prompts, their engine requests, and how much of each choice has been
 * written. A route reads the prompts into the tasks and submits them; reply.c does the rest. */
#ifndef BERTH_SERVER_ROUTES_GENERATE_JOB_H
#define BERTH_SERVER_ROUTES_GENERATE_JOB_H

#include <pthread.h>

#include "app/server/routes/generate/params.h"
#include "app/server/routes/generate/prompt.h"

/* One choice of the reply, which is one sample of the engine, and how much of it has been written.
 */
typedef struct choice {
    bool begun, ended;
    size_t tokens, text;
    size_t characters;                /* completions: the next text_offset */
    size_t reasoning, content, calls; /* chat */
    size_t arguments;                 /* chat: of the streamed call after those `calls` */
    size_t listed; /* tokens in the next two, kept since SGLang repeats them in every event */
    buffer logprob_list, top_list;
    size_t kept; /* the bytes that are reserved for those */
} choice;

typedef struct job job;

/* A prompt and its samples. */
typedef struct task {
    job *job;
    pthread_t submitter; /* any other thread that charges its meter does so for results */
    job_prompt prompt;
    char *id;
    output_options output;
    size_t top_stride;  /* of the engine's lists of top logprobs */
    bool scored;        /* the prompt gets logprobs */
    bool keeps_special; /* tokens in the text */
    json_object *stop_strings, *stop_tokens;
    berth_request *engine_request;
    uint64_t seen_news; /* berth_reply's `news`, when a stream last read it */
    choice *choices;
    size_t choice_count;
} task;

typedef struct choice_delta choice_delta;

typedef berth_status choice_writer(buffer *out, const choice_delta *delta, berth_error *error);

typedef struct reply_format {
    const char *id_prefix;
    const char *id_key;                /* NULL if choices stand alone, with no object around them */
    const char *object, *chunk_object; /* OpenAI's names for a reply and for an event, or NULL */
    bool prompt_beside_choices;        /* its ids and logprobs are not in each choice */
    bool opens_with_role; /* a stream opens each choice with an event that has no tokens */

    /* Writes the members of one choice. */
    choice_writer *write;

    /* For an API whose events have names, and otherwise NULL. A stream then calls the first in
     * place of `write`, for any number of whole events. The second is as in deferred_reply. */
    choice_writer *write_events;
    void (*complete_error)(const job *self, json_object *event);

    void (*release)(void *state); /* of the job's `format_state`, or NULL */
} reply_format;

struct job {
    http_request *request;
    const service *served;
    const reply_format *format;
    void *format_state;
    uint64_t nonce; /* random, for ids */
    int64_t created;
    double started;
    bool streamed;
    bool batch; /* the prompts came as a list */
    task *tasks;
    size_t task_count, choice_count, rule_count;
    size_t least_reply_bytes; /* for the tasks submitted so far */
    berth_parser *parser;     /* chat */
    buffer head;              /* what the reply, or each event, starts with */

    /* SGLang repeats a prompt's logprobs in every choice and event, so the latest are kept. */
    const task *listed_task;
    buffer prompt_logprob_list, prompt_top_list;

    reservation queued;  /* the tasks, and their requests as they were submitted */
    reservation results; /* what the engine has added to those */
    reservation kept;    /* what writers keep beside the reply */
    atomic_size_t most_results;
    atomic_bool refused; /* the engine could not add more, for the reason in `refusal` */
    berth_error refusal;
    berth_error write_error; /* why writing had to stop, if it did */
};

/* `batch_size` is 0 for a single prompt. Routes call reply_begin, which calls this. */
berth_status job_create(http_request *request, const reply_format *format, size_t batch_size,
                        bool streamed, job **created, berth_error *error);
void job_destroy(job *self);

/* Submits the task whose prompt has been read. */
berth_status job_submit(job *self, http_request *request, task *next, const generate_params *params,
                        berth_error *error);

/* Returns `status`. If it is a failure in a batch, the message gets the number of the prompt. */
berth_status job_name_task(const job *self, const task *culprit, berth_status status,
                           berth_error *error);

#endif
