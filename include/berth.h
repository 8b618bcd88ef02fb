/* Berth: Mixture-of-Experts inference on weights that change while it runs.
 *
 * A call that can fail returns a status and, if `error` is not NULL, describes the failure there.
 * Nothing passed in is kept after the call returns, unless its comment says so.
 * A struct that starts with `size` may gain fields in later releases: set `size` to its sizeof,
 * whether you fill it or the call does. A field left at zero takes its default.
 * Enums may gain values too.
 * Every call may come from any thread. A handle must not be used during or after its close. */
#ifndef BERTH_H
#define BERTH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BERTH_API __attribute__((visibility("default")))

typedef enum berth_status {
    BERTH_OK,
    BERTH_INVALID,     /* a bad argument, file or tensor */
    BERTH_UNSUPPORTED, /* well formed, but not something that Berth runs */
    BERTH_NOT_FOUND,   /* no such file or tensor */
    BERTH_IO,          /* a read or a write failed */
    BERTH_NO_MEMORY,
    BERTH_INCOMPLETE, /* tensors are missing; an update must write them first */
    BERTH_CONFLICT,   /* not possible in the engine's present state */
    BERTH_BUSY,       /* the queue is full; try again later */
    BERTH_RANK_LOST   /* a rank has died or stalled, and the engine can only be closed */
} berth_status;

typedef struct berth_error {
    berth_status status;
    char message[1020];
} berth_error;

typedef enum berth_dtype {
    BERTH_DTYPE_AUTO,
    BERTH_BFLOAT16,
    BERTH_FLOAT16,
    BERTH_FLOAT32,
    /* Only for the tensors of a quantized checkpoint. */
    BERTH_FLOAT8_E4M3,
    BERTH_INT8,
    BERTH_INT32,
    BERTH_INT64,
    BERTH_UINT8,
    BERTH_FLOAT8_E8M0
} berth_dtype;

/* This library's release, as "major.minor.patch". */
BERTH_API const char *berth_version(void);

/* Frees memory that a call below handed over. */
BERTH_API void berth_free(void *memory);

/* Lets a caller keep many calls within one budget. `charge` is asked before the memory that grows
 * with a text or a request is taken. If it fills in `error` and returns its status, the call or the
 * request fails with that. Nothing is refunded piece by piece: all of it is free again once the
 * call has returned, or the request has ended and been closed. A zeroed meter allows everything. */
typedef struct berth_meter {
    berth_status (*charge)(void *context, size_t bytes, berth_error *error);
    void *context;
} berth_meter;

/* ---- Text ---------------------------------------------------------------------------------- */

typedef struct berth_tokenizer berth_tokenizer;

/* Reads a model folder's tokenizer.json, or else its tiktoken.model, with tokenizer_config.json. */
BERTH_API berth_status berth_tokenizer_open(const char *folder, berth_tokenizer **tokenizer,
                                            berth_error *error);
BERTH_API void berth_tokenizer_close(berth_tokenizer *tokenizer);

/* Encodes UTF-8 text; the caller frees `*tokens`. `add_special` adds what the tokenizer's
 * post-processor adds, such as BOS. Leave it off for rendered chats, which carry their own. */
BERTH_API berth_status berth_encode(const berth_tokenizer *tokenizer, const char *text,
                                    size_t length, bool add_special, int32_t **tokens,
                                    size_t *count, berth_error *error);

typedef struct berth_encoding {
    size_t size;
    bool add_special;
    bool truncate;     /* keep the last `max_tokens` of a text that has more, rather than fail */
    size_t max_tokens; /* with the special ones; default: any number */
    berth_meter meter;
} berth_encoding;

/* berth_encode for a text of any length. One that has too many tokens is BERTH_INVALID, as early
 * as that is certain. Truncation gives the ids with which the whole text's would end. */
BERTH_API berth_status berth_encode_within(const berth_tokenizer *tokenizer, const char *text,
                                           size_t length, const berth_encoding *options,
                                           int32_t **tokens, size_t *count, berth_error *error);

/* Decodes to valid, NUL-terminated UTF-8; the caller frees `*text`. An id that the tokenizer does
 * not have decodes to nothing. */
BERTH_API berth_status berth_decode(const berth_tokenizer *tokenizer, const int32_t *tokens,
                                    size_t count, bool skip_special, char **text, size_t *length,
                                    berth_error *error);

/* The bytes that one token adds after other text, which may be part of a character; a special
 * token gives its name. Writes at most `capacity` of them, and returns how many there are. */
BERTH_API size_t berth_token_bytes(const berth_tokenizer *tokenizer, int32_t token, char *bytes,
                                   size_t capacity);

typedef struct berth_chat berth_chat;

/* Reads the chat templates of a model folder, and the special tokens that they may name.
 * A model without a template opens too. */
BERTH_API berth_status berth_chat_open(const char *folder, berth_chat **chat, berth_error *error);
BERTH_API void berth_chat_close(berth_chat *chat);

typedef struct berth_chat_options {
    size_t size;
    const char *chat_template;  /* a file, or Jinja text, in place of the model's templates */
    const char *default_kwargs; /* a JSON object, for what chat_template_kwargs leaves out */
} berth_chat_options;

/* berth_chat_open, with vLLM's --chat-template and --default-chat-template-kwargs. A template that
 * is given must compile. */
BERTH_API berth_status berth_chat_open_with(const char *folder, const berth_chat_options *options,
                                            berth_chat **chat, berth_error *error);

/* The model's tokenizer_config.json as a JSON object, with each token as its text and with the
 * default chat template that is in use. Lent until the chat closes. */
BERTH_API const char *berth_chat_describe(const berth_chat *chat);

/* Renders the model's chat template; the caller frees `*text`. `json` is an object with
 * `messages`, and optionally `tools`, `documents`, `add_generation_prompt` (default true),
 * `continue_final_message`, `chat_template` and `chat_template_kwargs`.
 * BERTH_NOT_FOUND if the model has no template and none is given. BERTH_UNSUPPORTED if the template
 * leaves the tools out, unless `tool_choice` is "none". */
BERTH_API berth_status berth_chat_render(const berth_chat *chat, const char *json,
                                         size_t json_length, char **text, size_t *length,
                                         berth_error *error);

/* The same, with the template's memory charged to `meter`, which may be NULL. */
BERTH_API berth_status berth_chat_render_within(const berth_chat *chat, const char *json,
                                                size_t json_length, const berth_meter *meter,
                                                char **text, size_t *length, berth_error *error);

/* Splits the answers to one chat request into reasoning, content and tool calls, as they arrive.
 * However an answer is cut into pieces, the result is the same. One thread uses it at a time. */
typedef struct berth_parser berth_parser;

typedef struct berth_tool_call {
    const char *name;
    const char *arguments; /* a JSON object */
} berth_tool_call;

/* A call for a stream, which can't wait for its end. Only the last of an answer may not have ended.
 * One that ends without being whole was malformed or cut short: its arguments never become valid
 * JSON, it is not in `calls`, and its text goes to the content. */
typedef struct berth_streamed_call {
    const char *name;
    const char *arguments; /* so far; a later view only has more */
    size_t arguments_length;
    bool ended, whole;
} berth_streamed_call;

/* All of an answer that is certain so far; a later view only has more. It is lent until that
 * answer is fed again. The texts end in a NUL, and may hold others. */
typedef struct berth_answer {
    size_t size;
    const char *reasoning;
    size_t reasoning_length;
    const char *content;
    size_t content_length;
    const berth_tool_call *calls; /* those that are whole */
    size_t call_count;
    const berth_streamed_call *streamed; /* every call whose arguments have begun */
    size_t streamed_count;
} berth_answer;

/* `json` is what berth_chat_render was given, and `prompt` what it gave. Only markup that the
 * template knows is looked for: its reasoning, and its calls if the request has tools and its
 * `tool_choice` is not "none". All other text is content, and so is a call that is malformed, or
 * that breaks the schema of a strict tool.
 * BERTH_UNSUPPORTED if calls are wanted, and the template has no markup for them that is known. */
BERTH_API berth_status berth_parser_open(const berth_chat *chat, const char *json,
                                         size_t json_length, const char *prompt,
                                         size_t prompt_length, size_t answers,
                                         berth_parser **parser, berth_error *error);
BERTH_API void berth_parser_close(berth_parser *parser);

/* Gives the parser, before it is fed, the `structured_outputs` that berth_chat_constraint got. Once
 * content has begun under that, nothing in it is markup. NULL and a structural tag change nothing.
 */
BERTH_API berth_status berth_parser_expect(berth_parser *parser, const char *structured_outputs,
                                           berth_error *error);

/* The marks that the parser looks for, as berth_sampling.kept_special takes them: many tokenizers
 * make them special tokens. Lent until the parser closes. */
BERTH_API const char *berth_parser_marks(const berth_parser *parser);

/* Adds text to the answer numbered `index`. `last` releases what was held back as possible markup,
 * and no text may follow it. */
BERTH_API berth_status berth_parser_feed(berth_parser *parser, size_t index, const char *text,
                                         size_t length, bool last, berth_answer *answer,
                                         berth_error *error);

/* ---- Ranks --------------------------------------------------------------------------------- */

/* An engine may span several processes, its ranks, with data-parallel attention and expert
 * parallelism: each runs attention for its own requests, and holds its own share of the experts.
 * Rank 0 opens the engine and makes every call on it; the others only follow. Berth needs one thing
 * of the network between them: `exchange`, an all-to-all. For ranks that are threads of one process
 * none of this is needed: set berth_options.tensor_parallel_size. */

typedef struct berth_transfer {
    size_t rank; /* at the other end; never this one */
    void *data;
    size_t bytes; /* never 0, and below 2 GiB */
} berth_transfer;

typedef struct berth_ranks {
    size_t size;
    size_t rank, count;
    size_t on_this_host; /* ranks that share this one's memory, itself included; default 1 */
    size_t on_its_cores; /* and those that share its cores; default 1 */

    /* Starts all the transfers, and returns when all have ended. Each list names a rank at most
     * once, and messages between two ranks keep their order. A receive's `bytes` is its capacity,
     * and becomes the length of the message. After `seconds`, which may be INFINITY, it fails and
     * names a silent rank, unless it can tell that all are alive and one is still working. A failed
     * exchange touches no `data` again. A long wait should not spin. */
    berth_status (*exchange)(void *context, const berth_transfer *sends, size_t send_count,
                             berth_transfer *receives, size_t receive_count, double seconds,
                             berth_error *error);
    void *context;

    size_t index_on_host; /* from 0, among those that share its memory; it chooses the GPU */
} berth_ranks;

enum { BERTH_MAX_RANKS = 1024 };

/* On every rank but 0: takes part in each engine that rank 0 opens, one at a time, and returns when
 * rank 0 dismisses it. A model's folder must be at the same path on every rank. */
BERTH_API berth_status berth_follow(const berth_ranks *ranks, berth_error *error);

/* On rank 0, while no engine is open. */
BERTH_API berth_status berth_dismiss(const berth_ranks *ranks, berth_error *error);

/* ---- Starting an engine -------------------------------------------------------------------- */

typedef struct berth_engine berth_engine;

typedef enum berth_device { BERTH_DEVICE_AUTO, BERTH_CPU, BERTH_CUDA, BERTH_ROCM } berth_device;

typedef enum berth_quantization {
    BERTH_AS_STORED,
    BERTH_QUANTIZE_INT8,
    BERTH_QUANTIZE_INT4
} berth_quantization;

typedef enum berth_speculation {
    BERTH_SPECULATION_AUTO, /* suffixes on the CPU, and none on a GPU */
    BERTH_SPECULATION_NONE,
    BERTH_SPECULATION_SUFFIX /* drafts from the prompt, and from the answers to it */
} berth_speculation;

enum { BERTH_MAX_LAYERS = 512, BERTH_MAX_DRAFT_TOKENS = 15 };

/* Threads, KV capacity and the limits of a step are each rank's own. */
typedef struct berth_options {
    size_t size;
    const char *model; /* a Hugging Face folder; without a tokenizer it serves token ids only */
    berth_device device;
    const char *kernels;      /* "portable", or a set such as "avx2"; default: the fastest */
    size_t threads;           /* default: this rank's share of the cores that it may use */
    berth_dtype dtype;        /* of the float weights in memory; default: as stored */
    berth_dtype kv_dtype;     /* default: float16 */
    size_t max_total_tokens;  /* KV capacity; default: up to 2 GiB, or what a GPU has left */
    size_t max_model_len;     /* default: the model's, lowered to fit the KV capacity */
    size_t max_num_seqs;      /* sequences in a step; default 256 */
    size_t max_batch_tokens;  /* in a step (chunked prefill); default 512, on a GPU 4096 */
    size_t max_requests;      /* in flight, with 64 times as many samples; default 4096 */
    size_t redundant_experts; /* extra slots in each layer; rounded up to fill every rank */
    bool no_prefix_cache;
    bool dummy_weights;              /* seeded random weights; config.json is enough */
    double update_idle_seconds;      /* an open update that idles this long fails; default 300 */
    berth_quantization quantization; /* of float matrices, as they are written */

    const berth_ranks *ranks;    /* NULL for one process. The table is copied, its context kept */
    double rank_timeout_seconds; /* a rank that is silent this long is lost; default 30 */
    const int32_t *placement;    /* to start with; default: slot p holds expert p modulo experts */
    size_t placement_count;
    size_t window_steps;    /* EPLB: the steps that the recent load covers; default 1000 */
    size_t rebalance_steps; /* from one automatic rebalance to the next; default: never */

    /* The share of a GPU's memory to take when awake; default 0.9. Unless max_total_tokens is
     * given, KV gets what the weights leave. */
    double gpu_memory_utilization;

    /* Shell patterns for tensors that an update may leave out. They keep their values, through a
     * level-2 sleep too, and dummy weights take them from the checkpoint if one is there. */
    const char *const *frozen_tensors;
    size_t frozen_tensor_count;

    /* For a model with recurrent layers: the states that it has room for, of running sequences and
     * of the prefix cache. max_num_seqs is lowered to half of this, unless that cache is off.
     * Default: as many as max_num_seqs can use, within a share of the memory that the weights
     * leave. */
    size_t max_mamba_cache_size;

    /* The engine has the product of these as its ranks; each defaults to 1. They are threads of
     * this process, with a GPU or a share of the cores each, and split the model as any ranks do,
     * whichever of the two is set. With `ranks`, leave both at 0 or have them agree with it. */
    size_t tensor_parallel_size, data_parallel_size;

    size_t kv_cache_bytes; /* the KV capacity in bytes, where max_total_tokens is left at 0 */

    /* A JSON object of up to 4 KiB, whose keys replace those of config.json, an update's too. */
    const char *hf_overrides;

    /* Where berth_info's sampling comes from: "auto" for the model's generation_config.json, "vllm"
     * for nowhere, or another folder. The second is a JSON object of values that win over it. */
    const char *generation_config, *override_generation_config;

    /* Shell patterns for tensors that the model does not use, which every load and update then
     * skips. Together they may have 4 KiB. */
    const char *const *ignore_tensors;
    size_t ignore_tensor_count;

    /* Speculative decoding, which changes no bit of any result. */
    berth_speculation speculation;
    size_t speculative_tokens; /* in one draft, at most; default BERTH_MAX_DRAFT_TOKENS */
    /* Drafts every token that is at least this likely to be accepted, whatever it costs. By default
     * the threshold follows the measured times of steps. */
    double draft_min_chance;
} berth_options;

/* What never changes in an engine's life. Memory and limits are one rank's. Its strings are static.
 */
typedef struct berth_info {
    size_t size;
    const char *family;
    const char *kernels;
    size_t threads;
    berth_dtype dtype; /* of the largest matrices that are not quantized */
    berth_dtype kv_dtype;
    size_t vocabulary, hidden_size, layers;
    size_t experts, experts_per_token, expert_slots; /* in one layer, on all ranks; 0 if dense */
    size_t parameters, active_parameters;
    size_t weights_bytes, kv_bytes;
    size_t scratch_bytes;   /* activations, and each thread's workspace */
    size_t available_bytes; /* that it could take, before anything was allocated */
    size_t max_total_tokens, max_model_len, max_num_seqs, max_batch_tokens;
    size_t trained_model_len; /* the longest sequence that config.json allows */
    size_t decode_bytes;      /* weights read to decode one token */
    size_t token_flops;       /* for a token without its logits, attention aside */
    size_t logits_flops;      /* more for its logits */
    size_t position_flops;    /* more for each position that it attends to */
    /* Sampling as generation_config.json suggests it, or 0. The engine never applies these. */
    double temperature, top_p, min_p, repetition_penalty;
    size_t top_k;

    size_t ranks;
    size_t expert_bytes; /* of the largest expert slot */
    size_t window_steps, rebalance_steps;
    bool has_experts[BERTH_MAX_LAYERS];

    const char *quantization; /* "none", or that of the layers' largest quantized matrices */
    size_t checkpoint_bytes;  /* of the tensors in the model's files; 0 if those were not read */

    berth_device device;      /* never BERTH_DEVICE_AUTO */
    berth_dtype stored_dtype; /* of matrices that are rounded on loading; AUTO if none are */
    const char *transport; /* of tokens and experts between ranks: "none", "exchange" or "nccl" */

    /* Of the recurrent layers: one sequence's state, and how many of them kv_bytes includes. */
    size_t state_bytes, state_slots;
    size_t asked_num_seqs;  /* max_num_seqs, before it was lowered to fit those */
    size_t skipped_tensors; /* in the model's files: those of vision towers and draft layers */

    size_t local_ranks;          /* those of its ranks that are in this process: 1, or all */
    size_t tensor_parallel_size; /* as the options gave it, for clients that count ranks by it */

    size_t position_bytes; /* of the KV cache, read for each position that a token attends to */
    /* Layers with a sliding window or an indexer attend to at most `reach` positions. These are
     * their shares of position_flops and position_bytes. */
    size_t reach, reach_flops, reach_bytes;

    /* More of the suggested sampling. The last three come only from override_generation_config. */
    bool suggests_greedy; /* the temperature of 0 is meant */
    double presence_penalty, frequency_penalty;
    size_t max_new_tokens; /* a limit on every answer, or 0 */

    size_t speculative_tokens; /* in one draft, at most; 0 without speculation */
    size_t suffix_bytes;       /* of the table that drafts come from, on rank 0's host */
} berth_info;

/* What an engine with these options would be. Needs only config.json, but takes the formats
 * of the weights from their files if those are there. Succeeds even if the model would not fit.
 * Of `ranks` it reads only the counts. */
BERTH_API berth_status berth_inspect(const berth_options *options, berth_info *info,
                                     berth_error *error);

/* Loads the model and captures its graphs (on a GPU, CUDA graphs). A model that won't fit is
 * refused before any of its memory is allocated. No file stays open or mapped. */
BERTH_API berth_status berth_open(const berth_options *options, berth_engine **engine,
                                  berth_error *error);

/* Aborts every request. Their handles stay readable until they are closed. */
BERTH_API void berth_close(berth_engine *engine);

BERTH_API void berth_get_info(const berth_engine *engine, berth_info *info);

/* Lent until the engine closes; NULL if the folder has no tokenizer. */
BERTH_API const berth_tokenizer *berth_get_tokenizer(const berth_engine *engine);

/* ---- A model's files ----------------------------------------------------------------------- */

typedef enum berth_file_kind {
    BERTH_FILE_CONFIG,  /* all that berth_inspect needs */
    BERTH_FILE_TEXT,    /* the tokenizer, the chat templates and generation_config.json */
    BERTH_FILE_WEIGHTS, /* of these two kinds, only the first file that a model has is read */
    BERTH_FILE_INDEX    /* of the shards that hold the weights */
} berth_file_kind;

typedef struct berth_model_file {
    size_t size;
    berth_file_kind kind;
    bool is_usual;    /* nearly every model has it, and it is listed last of its kind */
    const char *name; /* static; with a trailing slash, every file in that folder */
} berth_model_file;

/* Lists the files that Berth reads if a model has them, in the order in which to download them.
 * False past the last. */
BERTH_API bool berth_model_file_describe(size_t index, berth_model_file *file);

/* Gives the shards that the index at `path` names, each followed by a NUL, in `length` bytes. The
 * caller frees `*names`. */
BERTH_API berth_status berth_list_shards(const char *path, char **names, size_t *length,
                                         berth_error *error);

/* ---- Options by name ----------------------------------------------------------------------- */

/* A launcher, such as the `berth` command or the Python package, need not know the fields of
 * berth_options. It lists the options, and passes their values on as text. */

typedef enum berth_option_scope {
    BERTH_ENGINE_FLAG,  /* of any command that opens an engine */
    BERTH_SERVING_FLAG, /* of a server only */
    BERTH_KEYWORD_ONLY, /* not offered on a command line, and without help */
    BERTH_UNLISTED_FLAG /* another engine's spelling: taken as a flag, but without help */
} berth_option_scope;

/* Its strings are static. */
typedef struct berth_option {
    size_t size;
    const char *name; /* as a flag, such as "--max-num-seqs" */
    berth_option_scope scope;
    bool is_list;      /* each value that it is given adds to the earlier ones */
    const char *value; /* what the help calls its value; NULL for a switch */
    const char *help;
    const char *default_text; /* or NULL */
} berth_option;

/* Lists the options. False past the last. */
BERTH_API bool berth_option_describe(size_t index, berth_option *option);

/* Fills in a berth_options, and owns what that then points to. Call _set for each option, _finish,
 * and then _place_experts. One thread uses it at a time. */
typedef struct berth_args berth_args;

/* `options` is kept, and written to by the calls below. What it holds now are the defaults; its
 * redundant_experts are then limited to the model's experts. */
BERTH_API berth_status berth_args_open(berth_options *options, berth_args **args,
                                       berth_error *error);
BERTH_API void berth_args_close(berth_args *args);

/* `name` is a flag, or a keyword such as "max_num_seqs"; BERTH_NOT_FOUND if it is neither. `value`
 * is as on a command line, and "true" or "false" for a switch. As in vLLM, "--no-NAME" turns a
 * switch off, and "--NAME.KEY" sets one key of a value that the help calls JSON. */
BERTH_API berth_status berth_args_set(berth_args *args, const char *name, const char *value,
                                      berth_error *error);

/* Reconciles the options, and reads the files that they name. It needs no model, so it can come
 * before a download. `warning`, which may be NULL, gets a static text for the user, or NULL. */
BERTH_API berth_status berth_args_finish(berth_args *args, const char **warning,
                                         berth_error *error);

/* Lists what the user should know about options that were accepted but have no effect, such as
 * another engine's draft model. The texts are static. NULL past the last. */
BERTH_API const char *berth_args_note(const berth_args *args, size_t index);

/* Checks the options against the model, and sets redundant_experts and the placement. The options
 * must have their model and ranks by now. */
BERTH_API berth_status berth_args_place_experts(berth_args *args, berth_error *error);

/* ---- Generating ---------------------------------------------------------------------------- */

typedef struct berth_request berth_request;

#define BERTH_REST_OF_CONTEXT SIZE_MAX

enum {
    BERTH_MAX_SAMPLES = 1024,
    BERTH_MAX_TOP_LOGPROBS = 1024,
    BERTH_MAX_STOP_STRINGS = 256,
    BERTH_MAX_STOP_BYTES = 1024, /* in one stop string */
    BERTH_VERSION_BYTES = 128    /* in a weight version, with its NUL */
};

typedef enum berth_logprobs_mode {
    BERTH_LOGPROBS_RAW,         /* of the model's logits */
    BERTH_LOGPROBS_TEMPERATURE, /* after biases, penalties and temperature */
    BERTH_LOGPROBS_PROCESSED    /* after min-p, top-k and top-p too: what was sampled from */
} berth_logprobs_mode;

typedef struct berth_token_value {
    int32_t token;
    float value;
} berth_token_value;

typedef struct berth_sampling {
    size_t size;
    size_t n;          /* samples, which share one prefill; default 1 */
    size_t max_tokens; /* 0 only scores the prompt; may be BERTH_REST_OF_CONTEXT */
    size_t min_tokens; /* nothing stops a sample before it has this many */

    /* Applied in this order; 0 turns each one off. Temperature 0 is greedy. */
    const berth_token_value *logit_bias;
    size_t logit_bias_count;
    double repetition_penalty;                  /* on tokens of the prompt and the output */
    double presence_penalty, frequency_penalty; /* on tokens of the output */
    double temperature, min_p;
    size_t top_k;
    double top_p;
    bool has_seed; /* without one, the request gets a fresh seed */
    uint64_t seed;

    const char *const *stop_strings;
    size_t stop_string_count;
    const int32_t *stop_tokens;
    size_t stop_token_count;
    bool ignore_eos;
    bool keep_stop_text;    /* leave the stop string or token in the text */
    bool keep_special_text; /* decode special tokens too */

    berth_logprobs_mode logprobs_mode; /* for the output; a prompt's are always raw */
    size_t top_logprobs;               /* how many top logprobs to report at each position */
    bool prompt_logprobs;
    bool routed_experts;
    bool sampling_mask;     /* report the tokens left by min-p, top-k and top-p; one must be on */
    const char *cache_salt; /* only requests with equal salts share cached prefixes */

    /* Called on the engine's thread whenever the request has new output, the last time when it
     * ends. It must return at once, and must not call into Berth. It is never called after
     * berth_request_close has returned. */
    void (*notify)(void *context);
    void *notify_context;

    /* Charged by berth_submit, and then as results grow, on the engine's thread and under the rules
     * of `notify`. A refusal then fails all the samples that have not ended. */
    berth_meter meter;

    /* These rule tokens out, before all else. A sampling_mask may be asked for with them alone. */
    const int32_t *allowed_tokens; /* default: all */
    size_t allowed_token_count;
    const char *const *bad_words; /* no sample gets the token that would complete one */
    size_t bad_word_count;
    /* vLLM's structured_outputs, as the text of a JSON object with one of `json`, `json_object`,
     * `regex`, `choice`, `grammar` and `structural_tag`. berth_submit compiles it, unless it was
     * used lately. If the prompt opens the reasoning, it starts after that, but for a structural
     * tag. It turns ignore_eos off. */
    const char *structured_outputs;

    /* A special token that this text holds is decoded, and so is one that a stop string holds.
     * With structured_outputs, those that the constraint spells take this text's place. */
    const char *kept_special;

    /* Once the reasoning has this many tokens, those in the prompt included, its closing mark is
     * forced, unless another rule forbids that. Every family's marks are known. */
    bool has_thinking_budget;
    size_t thinking_budget;

    /* Each output position's `top` lists these, in this order, in place of the likeliest tokens.
     * top_logprobs must be at least their number. */
    const int32_t *logprob_tokens;
    size_t logprob_token_count;
} berth_sampling;

/* The structured_outputs for the answers to a chat request, whose `json` and `prompt` are as for
 * berth_parser_open: reasoning, where that may come, and then the calls that `tool_choice` and
 * strict tools ask for, or else content that fits `structured_outputs`, which may be NULL. The
 * caller frees `*constraint`, which is NULL if the answers are free. */
BERTH_API berth_status berth_chat_constraint(const berth_chat *chat, const char *json,
                                             size_t json_length, const char *prompt,
                                             size_t prompt_length, const char *structured_outputs,
                                             char **constraint, berth_error *error);

/* Does what allowed_tokens does, by biases. It fills `biases`, which has room for the `vocabulary`,
 * with -INFINITY for every other token, adds in the logit_bias that `sampling` has, and makes the
 * result its logit_bias. */
BERTH_API berth_status berth_allow_tokens(berth_sampling *sampling, const int32_t *allowed,
                                          size_t count, berth_token_value *biases,
                                          size_t vocabulary, berth_error *error);

typedef enum berth_field_kind {
    BERTH_FIELD_SWITCH, /* a bool */
    BERTH_FIELD_COUNT,  /* a size_t; a request's -1, where the range has it, stands for 0 */
    BERTH_FIELD_REAL,   /* a double */
    /* Each of the rest is one particular field. */
    BERTH_FIELD_SEED,
    BERTH_FIELD_BIASES,
    BERTH_FIELD_ALLOWED_TOKENS,
    BERTH_FIELD_STOP_STRINGS,
    BERTH_FIELD_STOP_TOKENS
} berth_field_kind;

/* A field of berth_sampling as front ends offer it: in requests, flags and Python's SamplingParams.
 * Its strings are static. */
typedef struct berth_sampling_field {
    size_t size;
    const char *name;        /* vLLM's and OpenAI's */
    const char *sglang_name; /* NULL if SGLang has no such field */
    berth_field_kind kind;
    bool inverted;      /* a switch that turns its member off */
    const char *member; /* of berth_sampling, at `offset` */
    size_t offset;
    double least, most;  /* that a request may give */
    double fallback;     /* vLLM's default */
    double engine_limit; /* the magnitude that berth_submit takes, if that is more than `most` */
    size_t suggestion;   /* the offset in berth_info of generation_config.json's value, or 0 */
    const char *flag, *value, *help; /* for a command line, or NULL */
} berth_sampling_field;

/* Lists the sampling fields. False past the last. */
BERTH_API bool berth_sampling_field_describe(size_t index, berth_sampling_field *field);

/* Queues a request; while the engine is paused, asleep or updating, it waits.
 * BERTH_INVALID if it could never fit, BERTH_BUSY if the queue is full, and BERTH_INCOMPLETE if
 * the engine is awake with tensors missing. */
BERTH_API berth_status berth_submit(berth_engine *engine, const int32_t *prompt, size_t count,
                                    const berth_sampling *sampling, berth_request **request,
                                    berth_error *error);

/* Waits until the request has ended, for at most `seconds`, which may be INFINITY. */
BERTH_API bool berth_request_wait(berth_request *request, double seconds);

/* The same, but also returns once its `news` is greater than `seen`. */
BERTH_API bool berth_request_wait_for_news(berth_request *request, uint64_t seen, double seconds);

/* Ends the request soon, in any state of the engine. It keeps what it had produced. */
BERTH_API void berth_request_cancel(berth_request *request);

/* Cancels the request if it has not ended, and releases the handle. */
BERTH_API void berth_request_close(berth_request *request);

/* Replies and samples are views. What they point to never changes or moves until the request is
 * closed; a later view only has more of it. */
typedef struct berth_reply {
    size_t size;
    uint64_t news; /* a counter that grows whenever a sample grows or ends */
    bool ended;
    berth_status status; /* not BERTH_OK if a sample failed */
    const char *message; /* why it failed, or "" */
    uint64_t seed;
    size_t cached_tokens;                /* of the prompt, found in the prefix cache */
    size_t preemptions;                  /* as of the last change of `news` */
    size_t scored_tokens;                /* prompt tokens that have logprobs below */
    const float *prompt_logprobs;        /* of each token given those before it; the first is NaN */
    const berth_token_value *prompt_top; /* [scored_tokens][top_logprobs]; the first row is empty */
    const uint32_t *prompt_ranks; /* of each token, from 1 for the likeliest; the first is 0 */

    /* In seconds of CLOCK_MONOTONIC, or 0 for what has not happened yet. */
    double queued_at, scheduled_at, first_token_at, last_token_at;
} berth_reply;

typedef enum berth_finish {
    BERTH_UNFINISHED,
    BERTH_STOPPED,
    BERTH_LENGTH,
    BERTH_ABORTED,
    BERTH_FAILED
} berth_finish;

typedef struct berth_sample {
    size_t size;
    berth_finish finish;
    int32_t stop_token;  /* the token that stopped it, or -1 */
    int32_t stop_string; /* the index of the string that stopped it, or -1 */
    size_t token_count;  /* a token that stops the sample is counted */
    const int32_t *tokens;
    const float *logprobs;
    const berth_token_value *top; /* [token_count][top_logprobs], best first; token -1 is empty */
    const char *text; /* valid UTF-8, no NUL after it; what may begin a stop string is held back */
    size_t text_length;
    size_t routed_rows;     /* for the prompt, and every output token but the last */
    const uint16_t *routed; /* [routed_rows][layers][experts_per_token]: logical experts, best
                             * first; zeros in a dense layer */
    char first_version[BERTH_VERSION_BYTES]; /* of the weights that it began on, or scored on */
    char last_version[BERTH_VERSION_BYTES];  /* of those that gave its last token */
    /* Output token i was sampled from mask_tokens[mask_starts[i]] up to mask_starts[i + 1]. */
    const int32_t *mask_tokens;
    const size_t *mask_starts;
    const uint32_t *ranks; /* of each token, from 1 for the likeliest, in the order of `top` */
} berth_sample;

BERTH_API void berth_request_reply(berth_request *request, berth_reply *reply);

/* False if the request has no such sample. */
BERTH_API bool berth_request_sample(berth_request *request, size_t index, berth_sample *view);

/* Lists the weight versions that have run any part of the request so far, oldest first. There are
 * several only if it was frozen across an update. False past the last. */
BERTH_API bool berth_request_version(berth_request *request, size_t index,
                                     char name[BERTH_VERSION_BYTES]);

/* ---- Pausing and sleeping ------------------------------------------------------------------ */

/* Each call from here on is safe in every state, and repeating one of this section changes nothing.
 * A pause, sleep or update start that is still draining requests fails with BERTH_CONFLICT if it is
 * resumed, woken or abandoned. The resume or wake that lets requests run again finishes an update
 * that was opened implicitly, by a write of part of the model. If that fails, the call is
 * BERTH_CONFLICT, but has still resumed or woken. */

typedef enum berth_state {
    BERTH_STATE_SERVING,
    BERTH_STATE_PAUSED,
    BERTH_STATE_ASLEEP,
    BERTH_STATE_UPDATING,
    BERTH_STATE_INCOMPLETE,
    BERTH_STATE_FAILED /* a rank is lost, so every request and call fails */
} berth_state;

enum { BERTH_WEIGHTS = 1, BERTH_KV_CACHE = 2 }; /* tags; scratch goes with the KV cache */

typedef struct berth_report {
    size_t size;
    berth_state state; /* the first that holds of: failed, updating, asleep, incomplete, paused */
    bool paused;
    unsigned asleep; /* tags */
    char weight_version[BERTH_VERSION_BYTES];
    size_t missing_tensors; /* counting each expert's matrices one by one */
    size_t plans_captured;  /* graphs of the forward pass; it never grows after the start */
    const void *weights_address, *kv_address, *scratch_address;
    size_t weights_bytes, kv_bytes, scratch_bytes; /* held now, by all ranks */
    size_t requests;                               /* not yet ended */
    size_t running, waiting;                       /* samples */
    size_t kv_tokens_used;
    uint64_t steps, computed_tokens, cached_tokens, sampled_tokens, preemptions;
    uint64_t rebalances;        /* that have been carried out, whether or not they moved anything */
    uint64_t slots_moved;       /* by those, and by placements that were set */
    double balancedness;        /* of the recent load, at most a second old */
    uint64_t snapshots_evicted; /* of recurrent states, from the prefix cache, for lack of slots */
    /* A draft is one sample's, in one step. Rejected tokens are not among the computed_tokens. */
    uint64_t drafts, draft_tokens, accepted_tokens;
} berth_report;

/* Never waits for a step or a command. */
BERTH_API void berth_get_report(berth_engine *engine, berth_report *report);

typedef struct berth_rank_report {
    size_t size;
    size_t threads;
    size_t running, waiting; /* samples that it has been given */
    size_t kv_tokens_used;
    uint64_t computed_tokens;
    size_t resident_bytes, peak_bytes; /* of its whole process; 0 if the system doesn't say */
    size_t plans_captured;
    uint64_t map_digest; /* of its logical-to-physical expert maps: the same on every rank */
    /* The rest are totals, and stay 0 on one rank. */
    uint64_t expert_rows;      /* token-expert pairs that it has run, for any rank's tokens */
    uint64_t token_bytes_sent; /* in the all-to-all, to other ranks */
    uint64_t block_bytes_sent; /* weights of experts that moved */
    uint64_t read_bytes;       /* of weights, from files */
    double step_seconds;
    double expert_seconds;   /* of the steps: running its own experts */
    double exchange_seconds; /* of the steps: the all-to-all, with its waiting */
    double counting_seconds; /* of the steps: counting the load, and choosing replicas */
} berth_rank_report;

/* Asks `count` ranks from `first` on, all between the same two steps. The `size` of the first
 * report stands for all of them. */
BERTH_API berth_status berth_get_rank_reports(berth_engine *engine, size_t first, size_t count,
                                              berth_rank_report *reports, berth_error *error);

typedef enum berth_limit {
    BERTH_READ_BANDWIDTH, /* bytes per second, from the GPU's own memory */
    BERTH_MATRIX_PEAK,    /* FLOPs per second of bfloat16 matmuls */
    BERTH_HOST_BANDWIDTH  /* bytes per second, from pinned host memory to the GPU */
} berth_limit;

/* Times the best that rank 0's GPU can do, between two steps. BERTH_UNSUPPORTED on a CPU. */
BERTH_API berth_status berth_measure_gpu(berth_engine *engine, berth_limit limit, double *rate,
                                         berth_error *error);

/* What becomes of the requests that were submitted before the call. A call that only repeats the
 * last one leaves those that were queued in between. */
typedef enum berth_pause_mode {
    BERTH_ABORT,  /* they end now, with what they have */
    BERTH_DRAIN,  /* those that can run finish first */
    BERTH_KEEP,   /* they freeze, and go on later with the KV that they have */
    BERTH_RETRACT /* they are preempted, and their KV is recomputed later */
} berth_pause_mode;

BERTH_API berth_status berth_pause(berth_engine *engine, berth_pause_mode mode, berth_error *error);
BERTH_API berth_status berth_resume(berth_engine *engine, berth_error *error);

/* Gives memory back and keeps its addresses. Level 1 drops the KV cache; level 2 the weights too,
 * so that every tensor but the frozen ones is missing until an update writes it. BERTH_KEEP acts as
 * BERTH_RETRACT, since the KV is lost. */
BERTH_API berth_status berth_sleep(berth_engine *engine, int level, berth_pause_mode mode,
                                   berth_error *error);

/* Like a level-2 sleep, for the tags given alone. There must be one. */
BERTH_API berth_status berth_release(berth_engine *engine, unsigned tags, berth_pause_mode mode,
                                     berth_error *error);

/* Wakes the tags given, or all for 0. If the memory can't be had, nothing has changed. */
BERTH_API berth_status berth_wake(berth_engine *engine, unsigned tags, berth_error *error);

/* Ends every request, running or waiting, and says how many there were. `count` may be NULL. */
BERTH_API berth_status berth_abort_all(berth_engine *engine, size_t *count, berth_error *error);

/* No prefix that is cached now will be used again. */
BERTH_API berth_status berth_flush_cache(berth_engine *engine, berth_error *error);

/* Flushes the cache, and has every request in flight compute its KV again. Nothing pauses. */
BERTH_API berth_status berth_retract(berth_engine *engine, berth_error *error);

/* ---- Weights ------------------------------------------------------------------------------- */

/* A tensor as checkpoints hold it: row-major, at any alignment. Experts may come one by one or
 * fused, under the names of a saved checkpoint or of a transformers state_dict.
 * An engine on a GPU also takes `data` in a GPU's memory, and waits for the work queued there.
 * Floats are rounded or quantized into their slot, the tensor's fixed place in memory. A slot in a
 * checkpoint's quantized format also takes that format's own tensors: writing one makes its others
 * missing until they are written. */
typedef struct berth_tensor {
    size_t size;
    const char *name;
    berth_dtype dtype;
    size_t rank;
    size_t shape[4]; /* only a tensor that is skipped, as a vision tower's are, can have more */
    const void *data;
    size_t bytes;
} berth_tensor;

/* A version is one whole model from one sender. An update lets the requests that can run finish on
 * the old weights, wakes the weights if they sleep, and then writes. What a call is given is
 * checked before its first byte is written. The update publishes a version only if it has itself
 * written every tensor but the frozen ones, and no tensor twice with other values. Any error fails
 * it: if nothing was written yet, the old weights go on serving; otherwise all that it touched is
 * missing until an update that is published has written it. docs/updates.md has every rule.
 *
 * A call with weights and no id is part of an update that has been started, unless that one's parts
 * give its id. Otherwise it is an update of its own if it holds the whole model, or is `partial`.
 * With less, it is BERTH_INVALID, or if the engine is paused or asleep it opens an update. */

/* What a call says about its update. Give the same one to each call from the start on. */
typedef struct berth_update {
    size_t size;
    uint64_t id; /* from berth_update_start. Once that update has ended, calls are BERTH_CONFLICT */
    /* To publish; two calls that name different ones fail the update. With none, the weights get a
     * new name, unless they are found to be the same as before. */
    const char *version;
    bool partial; /* publishes the tensors that are sent on top of those that are there */
    /* The call is an update of its own, and never joins one that has been started. To stream such
     * an update, set it on the start and the publish, and write the tensors in between with its id.
     * Set it on such a write only if that holds all the tensors. */
    bool lone;
    /* A random number that tells this sender's starts, and its calls with no id, from another's. */
    uint64_t sender;
} berth_update;

/* Sets `update->id`. Before the first write, a repeat gets the same id and any other start takes
 * the update's place. After it, a start is BERTH_CONFLICT, and fails the open update too. */
BERTH_API berth_status berth_update_start(berth_engine *engine, berth_update *update,
                                          berth_error *error);

BERTH_API berth_status berth_update_write(berth_engine *engine, const berth_update *update,
                                          const berth_tensor *tensors, size_t count,
                                          berth_error *error);

/* From a folder, which must hold the whole model unless the call is `partial`, and a config.json
 * only if that computes the same. NULL reads the latest whole folder again. A whole folder with no
 * id takes the place of an update that has taken weights, or is another sender's. */
BERTH_API berth_status berth_update_load(berth_engine *engine, const berth_update *update,
                                         const char *folder, berth_error *error);

/* Names the version of the open update. With none open, it renames the present weights, once the
 * requests that can run have finished. */
BERTH_API berth_status berth_update_name(berth_engine *engine, const berth_update *update,
                                         berth_error *error);

/* Finishes the update, once its uploads have ended. BERTH_CONFLICT if it has failed, or lacks
 * tensors. It has ended then too. */
BERTH_API berth_status berth_update_publish(berth_engine *engine, const berth_update *update,
                                            berth_error *error);

/* Ends the update as a failure; its later calls are told `reason`, which may be NULL. With no id,
 * it ends the sender's update and cancels its waiting starts, or with no sender anyone's. */
BERTH_API berth_status berth_update_cancel(berth_engine *engine, const berth_update *update,
                                           const char *reason, berth_error *error);

/* For a transport that has lost or refused a part: fails the update that the part was for, if any,
 * before any later call is carried out. Never waits. */
BERTH_API void berth_update_fail(berth_engine *engine, const berth_update *update,
                                 const char *reason);

/* A safetensors file that arrives in pieces of any size. An update can't finish before its uploads
 * have, and one that is an update of its own makes others wait. One thread uses it at a time. */
typedef struct berth_upload berth_upload;

/* `bytes` is the file's length, or SIZE_MAX if that is not known. With it, a short file is refused
 * before anything is written. An update of its own starts when the header has been checked. */
BERTH_API berth_status berth_update_upload(berth_engine *engine, const berth_update *update,
                                           size_t bytes, berth_upload **upload, berth_error *error);

/* May wait for requests to drain. After an error, every later call gives the same one. */
BERTH_API berth_status berth_upload_write(berth_upload *upload, const void *data, size_t bytes,
                                          berth_error *error);

/* Says that the file has ended. `tensors`, which may be NULL, gets the number that it held. */
BERTH_API berth_status berth_upload_finish(berth_upload *upload, size_t *tensors,
                                           berth_error *error);

/* Fails the update if the upload has not finished. Call it before berth_close. */
BERTH_API void berth_upload_close(berth_upload *upload);

/* Short forms for an engine with one sender. In order, they are berth_update_start, _write, _load,
 * _upload, _name, _publish and _cancel, with a berth_update that has at most a version. */
BERTH_API berth_status berth_update_begin(berth_engine *engine, berth_error *error);
BERTH_API berth_status berth_update_tensors(berth_engine *engine, const berth_tensor *tensors,
                                            size_t count, const char *version, berth_error *error);
BERTH_API berth_status berth_update_folder(berth_engine *engine, const char *folder,
                                           const char *version, berth_error *error);
BERTH_API berth_status berth_upload_open(berth_engine *engine, size_t bytes, const char *version,
                                         berth_upload **upload, berth_error *error);
BERTH_API berth_status berth_set_version(berth_engine *engine, const char *version,
                                         berth_error *error);
BERTH_API berth_status berth_update_finish(berth_engine *engine, const char *version,
                                           berth_error *error);
BERTH_API berth_status berth_update_abandon(berth_engine *engine, berth_error *error);

/* Makes every tensor missing, the frozen ones too, once the requests that can run have finished.
 * The memory is kept. */
BERTH_API berth_status berth_forget_weights(berth_engine *engine, berth_error *error);

enum { BERTH_NAME_BYTES = 128 };

/* Lists the model's tensors, with experts one by one. False past the last. */
BERTH_API bool berth_tensor_name(const berth_engine *engine, size_t index,
                                 char name[BERTH_NAME_BYTES]);

/* Fills in the shape, and the dtype and bytes of the slot, for a name in any layout. A quantized
 * matrix is described, read and digested as the float32 values that its codes stand for. */
BERTH_API berth_status berth_tensor_describe(const berth_engine *engine, const char *name,
                                             berth_tensor *tensor, berth_error *error);

/* Unpacks a tensor into `data` on the host, which must have exactly its bytes in `dtype` (by
 * default, the slot's). BERTH_INCOMPLETE if it is missing, and BERTH_CONFLICT during an upload. */
BERTH_API berth_status berth_tensor_read(berth_engine *engine, const char *name, berth_dtype dtype,
                                         void *data, size_t bytes, berth_error *error);

/* XXH3-64 of the bytes that berth_tensor_read gives by default. For a NULL name, XXH3-64 of the
 * digests of all listed tensors. It is computed from the slots, and fails if replicas differ. */
BERTH_API berth_status berth_digest(berth_engine *engine, const char *name, uint64_t *digest,
                                    berth_error *error);

/* The digest of every listed tensor, all of one moment. `count` is the length of the array. */
BERTH_API berth_status berth_digests(berth_engine *engine, uint64_t *digests, size_t count,
                                     berth_error *error);

/* ---- Weights from a trainer's GPUs --------------------------------------------------------- */

/* A trainer in another process broadcasts its tensors by NCCL, or shares them by CUDA IPC. Each
 * rank writes from its own GPU. A call with tensors is a part of an update, as an upload is, and no
 * wait for the trainer lasts longer than update_idle_seconds. docs/weight-sync.md has the rest. */

/* Asked often while a call waits for a trainer. If it fills in `error` and returns its status, the
 * call fails with that. A zeroed one never does. */
typedef struct berth_watch {
    berth_status (*check)(void *context, berth_error *error);
    void *context;
} berth_watch;

typedef enum berth_rendezvous {
    BERTH_TORCH_GROUP, /* a torch.distributed group with a store of its own, as SGLang joins */
    BERTH_VLLM_GROUP   /* vLLM's StatelessProcessGroup and PyNcclCommunicator */
} berth_rendezvous;

enum { BERTH_UNIQUE_ID_BYTES = 128 };

typedef struct berth_group {
    size_t size;
    const char *name; /* for a torch group, the one that the trainer gave it */
    berth_rendezvous rendezvous;
    const char *host; /* of the trainer's TCPStore */
    size_t port;
    const void *unique_id;    /* an ncclUniqueId, for a vLLM group that has no store */
    size_t rank_offset;       /* of this engine's rank 0; the others follow it */
    size_t world_size;        /* the senders, and every rank of every engine */
    const char *nccl_library; /* of the trainer's very version; default: the loader's */
    berth_watch watch;
} berth_group;

/* Has every rank join. It takes the place of a group with the same name, and ends that one's call
 * and any update that it has left open. A torch group may form only at its first broadcast, which
 * then reports any failure to. */
BERTH_API berth_status berth_group_join(berth_engine *engine, const berth_group *group,
                                        berth_error *error);

/* Leaves the group, if there is one, and ends its call. NULL names them all. */
BERTH_API berth_status berth_group_leave(berth_engine *engine, const char *name,
                                         berth_error *error);

/* How a sender lays out its tensors. */
typedef enum berth_framing {
    BERTH_ONE_BY_ONE,     /* a broadcast, or a handle, for each */
    BERTH_FLATTENED,      /* one for all, end to end */
    BERTH_PACKED_BUCKETS, /* vLLM to 0.34: end to end, until they are more than buffer_bytes */
    BERTH_PACKED_CHUNKS,  /* from 0.35: at multiples of 16 in a stream, cut every buffer_bytes */
    BERTH_PRIME_RL,       /* broadcasts of a whole model, which describe themselves */
    BERTH_SGLANG_PICKLES  /* handles with their names: a flattened bucket, or a list */
} berth_framing;

typedef struct berth_sent_tensor {
    const char *name;
    const char *dtype; /* as torch calls it, such as "bfloat16" */
    const size_t *shape;
    size_t rank;
} berth_sent_tensor;

typedef struct berth_broadcast {
    size_t size;
    const char *group;
    size_t root; /* the sender's rank */
    berth_framing framing;
    size_t buffer_bytes;              /* default: 1 GiB */
    const berth_sent_tensor *tensors; /* in a vLLM group, none means the root's last list again */
    size_t count;
    const berth_error *refusal; /* if the caller has found fault with the call already */
    berth_watch watch;
} berth_broadcast;

/* Receives the tensors and writes them. If they are refused they are still received, so that the
 * sender goes on. If they can't be, the group is left too, since it is out of step. */
BERTH_API berth_status berth_update_receive(berth_engine *engine, const berth_update *update,
                                            const berth_broadcast *broadcast, berth_error *error);

typedef struct berth_pickle {
    const void *data;
    size_t bytes;
} berth_pickle;

typedef struct berth_handles {
    size_t size;
    berth_framing framing;       /* of vLLM's, a pickled list is always BERTH_ONE_BY_ONE */
    const berth_pickle *pickles; /* SGLang's for each rank, or else one. They are read, never run */
    size_t pickle_count;
    const berth_sent_tensor *tensors; /* with BERTH_PACKED_CHUNKS, those that start in this chunk */
    size_t count;
    size_t buffer_bytes; /* given with a stream's first chunk, and with no other */
    bool last;           /* chunk of its stream */
    const berth_error *refusal;
    berth_watch watch;
} berth_handles;

/* Maps the trainer's tensors, writes them, and tells PyTorch that it may free them. A tensor that
 * is on one rank's GPU alone is passed on to the others that hold it. */
BERTH_API berth_status berth_update_import(berth_engine *engine, const berth_update *update,
                                           const berth_handles *handles, berth_error *error);

/* ---- Experts ------------------------------------------------------------------------------- */

/* A placement is EPLB's physical-to-logical map, [layers][expert_slots]: the logical expert in each
 * slot. Slot p is on rank p / (expert_slots / ranks). Every expert needs at least one slot. The
 * rows of dense layers are ignored. `count` is the length of the array. */
BERTH_API berth_status berth_get_placement(berth_engine *engine, int32_t *placement, size_t count,
                                           berth_error *error);

/* Moves experts a few at a time between steps, and returns once the placement is live.
 * `slots_moved` may be NULL. */
BERTH_API berth_status berth_set_placement(berth_engine *engine, const int32_t *placement,
                                           size_t count, size_t *slots_moved, berth_error *error);

/* [layers][experts]: the tokens routed to each logical expert since the last reset. */
BERTH_API berth_status berth_get_expert_load(berth_engine *engine, uint64_t *load, size_t count,
                                             bool reset, berth_error *error);

/* The same for the latest window_steps steps, and up to a sixteenth more. No reset touches it. */
BERTH_API berth_status berth_get_recent_load(berth_engine *engine, uint64_t *load, size_t count,
                                             berth_error *error);

/* Balancedness is the ranks' mean load over their greatest, averaged over the layers with experts.
 * An expert's load is split evenly among its slots, and a layer with no load counts as 1. */
typedef struct berth_rebalancing {
    size_t size;
    double balancedness_before, balancedness_after;
    size_t slots_moved;
} berth_rebalancing;

/* Plans for the recent load, however little there is, and returns once the result is live.
 * `outcome` may be NULL. */
BERTH_API berth_status berth_rebalance(berth_engine *engine, berth_rebalancing *outcome,
                                       berth_error *error);

/* ---- The EPLB planner, without an engine --------------------------------------------------- */

typedef struct berth_planning {
    size_t size;
    size_t layers, experts;
    size_t slots; /* in a layer: at least `experts`, and a multiple of `ranks` */
    size_t ranks;
    /* Where the groups (runs of consecutive experts) and the ranks both divide among the nodes,
     * each group is kept within one node, even at a cost in balance. Default: 1 of each. */
    size_t nodes, groups;
    const double *load; /* [layers][experts]; finite, and not negative */
} berth_planning;

/* Fills in a placement for the load. Given the `present` one, it changes as few slots as it can to
 * reach the same balance, and none for a gain within noise. The result is a function of the
 * arguments. */
BERTH_API berth_status berth_plan_placement(const berth_planning *planning, const int32_t *present,
                                            int32_t *placement, berth_error *error);

/* `rank_load`, which may be NULL, gets [layers][ranks]. */
BERTH_API berth_status berth_measure_placement(const berth_planning *planning,
                                               const int32_t *placement, double *balancedness,
                                               double *rank_load, berth_error *error);

/* A placement or a recorded load, from the JSON of SGLang or vllm-ascend. */
typedef struct berth_expert_table {
    size_t size;
    const char *source; /* names it in messages */
    size_t rows, width; /* a row for each layer, or for each that has experts */
    size_t ranks;       /* 0 unless the document says */
    int32_t *placement; /* [rows][width]; either this is set, or the load */
    double *load;       /* summed over the steps, if the document has them */
} berth_expert_table;

/* What to look for. Of a document that has both, EITHER takes the placement, as SGLang does. */
typedef enum berth_expert_content {
    BERTH_EXPERT_PLACEMENT,
    BERTH_EXPERT_LOAD,
    BERTH_EXPERT_EITHER
} berth_expert_content;

/* These keep the pointer `path` or `source`. A failure leaves nothing to free. */
BERTH_API berth_status berth_expert_table_read(const char *path, berth_expert_content wanted,
                                               berth_expert_table *table, berth_error *error);
BERTH_API berth_status berth_expert_table_parse(const char *json, size_t length, const char *source,
                                                berth_expert_content wanted,
                                                berth_expert_table *table, berth_error *error);
BERTH_API void berth_expert_table_free(berth_expert_table *table);

/* Gives a valid placement for the model, which the caller frees: the table's own, or a plan for its
 * load. Of `info` it reads layers, has_experts, experts, expert_slots and ranks. */
BERTH_API berth_status berth_expert_table_fit(const berth_expert_table *table,
                                              const berth_info *info, int32_t **placement,
                                              berth_error *error);

#ifdef __cplusplus
}
#endif

#endif
