/* The options of vLLM and SGLang that are not Berth's own, so that their launch lines and scripts
 * start here. One that could change an answer, or what a client gets, is never merely accepted. One
 * that is in neither table is an error. */
#include "base/sizes.h"
#include "config/options.h"

/* clang-format off */

/* Notes */
static const char text_only[] = "Berth serves text only, and refuses a request with an image";
const char other_speculation[] =
    "these options for speculative decoding have no effect: Berth runs no draft model, and has only "
    "--speculative-config '{\"method\": \"suffix\"}'";
static const char one_cache[] =
    "the options for offloading KV have no effect: the prefix cache stays in the KV cache";
static const char refused_later[] =
    "a request for a logit processor, prompt embeddings or hidden states is still refused";
static const char no_tools[] =
    "--tool-server has no effect: Berth runs no tools, and refuses a request for a built-in one";
static const char no_traces[] =
    "the options for traces and profiles have no effect: Berth exports /metrics";

/* Reasons for a refusal, each of which follows "NAME is VALUE, but" */
static const char no_layer_split[] =
    "Berth splits experts and not layers; count those ranks in tensor_parallel_size";
static const char one_host[] = "ranks on several hosts are started by mpirun";
static const char choose_gpus[] = "Berth takes the GPUs in turn; set CUDA_VISIBLE_DEVICES";
static const char one_engine[] =
    "Berth's KV stays in the engine, which both prefills and decodes; run whole replicas";
static const char no_offload[] =
    "Berth holds all weights on one kind of device; use more ranks, --quantization or the CPU";
static const char no_lora[] = "Berth loads no adapters; merge one into the weights, and send those";
static const char only_generates[] = "Berth only generates text, and scores it with logprobs";
static const char float_states[] = "Berth's recurrent states are float32; leave it out";
static const char own_parser[] = "Berth runs no plugin, and parses the chat template's own markup";
static const char no_plugins[] = "Berth runs no Python in its engine or server; leave it out";
static const char use_proxy[] =
    "Berth serves plain HTTP on a port, with no CORS; put a reverse proxy before it";
static const char ask_for_usage[] = "a stream has its usage only if stream_options asks for it";
static const char whole_text[] =
    "/generate streams all the text so far; OpenAI's routes stream only what is new";
static const char only_xgrammar[] = "Berth's one back end for structured output is xgrammar";
static const char in_order[] = "Berth orders requests by their arrival and their size alone";

/* What follows a flag */
#define SWITCH .value = NULL
#define VALUE .value = "VALUE"
#define JSON .value = "JSON"
#define LIST .value = "VALUE...", .is_list = true

#define ROW(name, kind, ...) {name, kind, .scope = BERTH_UNLISTED_FLAG, __VA_ARGS__}
#define SAME(name, shape, ours) ROW(name, OPTION_ALIAS, shape, .same_as = {ours})
#define ACCEPT(name, shape) ROW(name, OPTION_IGNORED, shape)
#define NOTE(name, shape, note) ROW(name, OPTION_IGNORED, shape, .advice = (note))
#define REFUSE(name, shape, why) ROW(name, OPTION_UNSUPPORTED, shape, .advice = (why))
#define ONLY(name, words, why) \
    ROW(name, OPTION_UNSUPPORTED, VALUE, .harmless = (words), .advice = (why))

const option foreign_options[] = {
    /* ---- Other spellings of Berth's options */
    SAME("--context-length", VALUE, "--max-model-len"),
    SAME("-sc", JSON, "--speculative-config"),
    SAME("--spec-method", VALUE, "--speculative-config.method"),
    SAME("--spec-tokens", VALUE, "--speculative-config.num_speculative_tokens"),
    SAME("--context-len", VALUE, "--max-model-len"),
    SAME("--max-running-requests", VALUE, "--max-num-seqs"),
    SAME("--chunked-prefill-size", VALUE, "--max-num-batched-tokens"),
    SAME("--disable-radix-cache", SWITCH, "--no-enable-prefix-caching"),
    SAME("--max-num-queued-reqs", VALUE, "--max-queued-requests"),
    SAME("--device-memory-utilization", VALUE, "--gpu-memory-utilization"),
    SAME("--mem-fraction", VALUE, "--gpu-memory-utilization"),
    SAME("--mem-frac", VALUE, "--gpu-memory-utilization"),
    SAME("-q", VALUE, "--quantization"),
    SAME("--sampling-defaults", VALUE, "--generation-config"),
    SAME("--json-model-override-args", JSON, "--hf-overrides"),
    SAME("--rope-theta", VALUE, "--hf-overrides.rope_theta"),
    SAME("--tensor-parallel", VALUE, "--tensor-parallel-size"),
    SAME("--tp-size", VALUE, "--tensor-parallel-size"),
    SAME("--tp", VALUE, "--tensor-parallel-size"),
    SAME("-tp", VALUE, "--tensor-parallel-size"),
    SAME("--data-parallel", VALUE, "--data-parallel-size"),
    SAME("--dp-size", VALUE, "--data-parallel-size"),
    SAME("--dp", VALUE, "--data-parallel-size"),
    SAME("-dp", VALUE, "--data-parallel-size"),
    SAME("--pp-size", VALUE, "--pipeline-parallel-size"),
    SAME("--pp", VALUE, "--pipeline-parallel-size"),
    SAME("-pp", VALUE, "--pipeline-parallel-size"),
    SAME("-dpl", VALUE, "--data-parallel-size-local"),
    SAME("-pcp", VALUE, "--prefill-context-parallel-size"),

    /* ---- Accepted, since Berth does it anyway or has no use for it */

    /* Always on */
    ACCEPT("--enable-chunked-prefill", SWITCH), ACCEPT("--enable-mixed-chunk", SWITCH),
    ACCEPT("--enable-deterministic-inference", SWITCH), ACCEPT("--enable-fp32-lm-head", SWITCH),
    ACCEPT("--enable-sleep-mode", SWITCH), ACCEPT("--enable-memory-saver", SWITCH),
    ACCEPT("--enable-metrics", SWITCH), ACCEPT("--enable-cache-report", SWITCH),
    ACCEPT("--enable-prompt-tokens-details", SWITCH),
    ACCEPT("--enable-server-load-tracking", SWITCH),
    ACCEPT("--enable-tokenizer-info-endpoint", SWITCH), ACCEPT("--enable-scale-out", SWITCH),
    ACCEPT("--skip-tokenizer-init", SWITCH),
    ACCEPT("--expert-distribution-recorder-mode", VALUE),

    /* The chat template says how tool calls and reasoning are written. */
    ACCEPT("--enable-auto-tool-choice", SWITCH),
    ACCEPT("--tool-call-parser", VALUE), ACCEPT("--reasoning-parser", VALUE),
    NOTE("--tool-parser-plugin", VALUE, own_parser),
    NOTE("--reasoning-parser-plugin", VALUE, own_parser),

    /* No code of the model's is run, and its files are read in one way. */
    ACCEPT("--trust-remote-code", SWITCH), ACCEPT("--use-tqdm-on-load", SWITCH),
    ACCEPT("--weight-loader-disable-mmap", SWITCH),
    ACCEPT("--weight-loader-prefetch-checkpoints", SWITCH),
    ACCEPT("--enable-ep-weight-filter", SWITCH),
    ACCEPT("--code-revision", VALUE), ACCEPT("--model-impl", VALUE),
    ACCEPT("--safetensors-load-strategy", VALUE), ACCEPT("--max-parallel-loading-workers", VALUE),
    ACCEPT("--tokenizer-worker-num", VALUE), ACCEPT("--detokenizer-worker-num", VALUE),
    ACCEPT("--model-loader-extra-config", JSON),
    ACCEPT("--ignore-patterns", LIST),

    /* How to split the model over the ranks, which Berth does in only one way */
    ACCEPT("--enable-expert-parallel", SWITCH), ACCEPT("-ep", SWITCH),
    ACCEPT("--enable-dp-lm-head", SWITCH), ACCEPT("--enable-prefill-cp", SWITCH),
    ACCEPT("--enable-nsa-prefill-context-parallel", SWITCH), ACCEPT("--enable-dbo", SWITCH),
    ACCEPT("--enable-two-batch-overlap", SWITCH), ACCEPT("--enable-single-batch-overlap", SWITCH),
    ACCEPT("--disable-custom-all-reduce", SWITCH), ACCEPT("--enable-p2p-check", SWITCH),
    ACCEPT("--enable-symm-mem", SWITCH), ACCEPT("--enable-torch-symm-mem", SWITCH),
    ACCEPT("--enable-nccl-nvls", SWITCH), ACCEPT("--enable-mscclpp", SWITCH),
    ACCEPT("--disable-nccl-for-dp-synchronization", SWITCH), ACCEPT("--numa-bind", SWITCH),
    ACCEPT("--expert-parallel-size", VALUE), ACCEPT("--ep-size", VALUE), ACCEPT("--ep", VALUE),
    ACCEPT("--attention-data-parallel-size", VALUE), ACCEPT("--attn-dp-size", VALUE),
    ACCEPT("--attention-context-parallel-size", VALUE), ACCEPT("--attn-cp-size", VALUE),
    ACCEPT("--decode-context-parallel-size", VALUE), ACCEPT("--dcp-size", VALUE),
    ACCEPT("-dcp", VALUE), ACCEPT("--moe-dense-tp-size", VALUE), ACCEPT("--moe-dp-size", VALUE),
    ACCEPT("--cp-strategy", VALUE), ACCEPT("--nsa-prefill-cp-mode", VALUE),
    ACCEPT("--all2all-backend", VALUE), ACCEPT("--moe-a2a-backend", VALUE),
    ACCEPT("--deepep-mode", VALUE), ACCEPT("--deepep-config", VALUE),
    ACCEPT("--ep-dispatch-algorithm", VALUE), ACCEPT("--eplb-algorithm", VALUE),
    ACCEPT("--expert-placement-strategy", VALUE), ACCEPT("--load-balance-method", VALUE),
    ACCEPT("--distributed-executor-backend", VALUE), ACCEPT("--data-parallel-backend", VALUE),
    ACCEPT("--data-parallel-address", VALUE), ACCEPT("--data-parallel-rpc-port", VALUE),
    ACCEPT("--master-addr", VALUE), ACCEPT("--master-port", VALUE),
    ACCEPT("--dist-init-addr", VALUE), ACCEPT("--nccl-init-addr", VALUE),
    ACCEPT("--nccl-port", VALUE), ACCEPT("--dist-timeout", VALUE),
    ACCEPT("--distributed-timeout-seconds", VALUE), ACCEPT("--watchdog-timeout", VALUE),

    /* Compilers, CUDA graphs and choices of kernels */
    ACCEPT("--enforce-eager", SWITCH), ACCEPT("-O0", SWITCH), ACCEPT("-O1", SWITCH),
    ACCEPT("-O2", SWITCH), ACCEPT("-O3", SWITCH), ACCEPT("--disable-cuda-graph", SWITCH),
    ACCEPT("--disable-cuda-graph-padding", SWITCH), ACCEPT("--disable-prefill-cuda-graph", SWITCH),
    ACCEPT("--disable-decode-cuda-graph", SWITCH), ACCEPT("--disable-piecewise-cuda-graph", SWITCH),
    ACCEPT("--enable-piecewise-cuda-graph", SWITCH), ACCEPT("--enable-torch-compile", SWITCH),
    ACCEPT("--enable-flashinfer-autotune", SWITCH), ACCEPT("--disable-flashinfer-autotune", SWITCH),
    ACCEPT("--enable-flashinfer-allreduce-fusion", SWITCH),
    ACCEPT("--enable-aiter-allreduce-fusion", SWITCH),
    ACCEPT("--enable-fused-qk-norm-rope", SWITCH),
    ACCEPT("--disable-shared-experts-fusion", SWITCH), ACCEPT("--disable-cascade-attn", SWITCH),
    ACCEPT("--skip-server-warmup", SWITCH),
    ACCEPT("--optimization-level", VALUE), ACCEPT("--performance-mode", VALUE),
    ACCEPT("--max-seq-len-to-capture", VALUE), ACCEPT("--max-cudagraph-capture-size", VALUE),
    ACCEPT("--cuda-graph-max-bs", VALUE), ACCEPT("--cuda-graph-max-bs-decode", VALUE),
    ACCEPT("--cuda-graph-max-bs-prefill", VALUE), ACCEPT("--cuda-graph-backend-decode", VALUE),
    ACCEPT("--cuda-graph-backend-prefill", VALUE), ACCEPT("--torch-compile-max-bs", VALUE),
    ACCEPT("--attention-backend", VALUE), ACCEPT("--prefill-attention-backend", VALUE),
    ACCEPT("--decode-attention-backend", VALUE), ACCEPT("--sampling-backend", VALUE),
    ACCEPT("--moe-backend", VALUE), ACCEPT("--moe-runner-backend", VALUE),
    ACCEPT("--linear-backend", VALUE), ACCEPT("--fp8-gemm-backend", VALUE),
    ACCEPT("--fp4-gemm-backend", VALUE), ACCEPT("--fp8-gemm-runner-backend", VALUE),
    ACCEPT("--fp4-gemm-runner-backend", VALUE), ACCEPT("--mamba-backend", VALUE),
    ACCEPT("--linear-attn-backend", VALUE), ACCEPT("--linear-attn-prefill-backend", VALUE),
    ACCEPT("--linear-attn-decode-backend", VALUE), ACCEPT("--gdn-prefill-backend", VALUE),
    ACCEPT("--dsa-prefill-backend", VALUE), ACCEPT("--dsa-decode-backend", VALUE),
    ACCEPT("--nsa-prefill-backend", VALUE), ACCEPT("--nsa-decode-backend", VALUE),
    ACCEPT("--flashinfer-allreduce-fusion-backend", VALUE),
    ACCEPT("--triton-attention-num-kv-splits", VALUE),
    ACCEPT("--compilation-config", JSON), ACCEPT("-cc", JSON), ACCEPT("-O", JSON),
    ACCEPT("--attention-config", JSON), ACCEPT("-ac", JSON), ACCEPT("--kernel-config", JSON),
    ACCEPT("--cuda-graph-config", JSON),
    ACCEPT("--cudagraph-capture-sizes", LIST), ACCEPT("--cuda-graph-sizes", LIST),
    ACCEPT("--cuda-graph-bs", LIST), ACCEPT("--cuda-graph-bs-decode", LIST),

    /* Scheduling and the layout of the caches, on which no answer depends here */
    ACCEPT("--async-scheduling", SWITCH), ACCEPT("--disable-overlap-schedule", SWITCH),
    ACCEPT("--disable-hybrid-kv-cache-manager", SWITCH),
    ACCEPT("--disable-hybrid-swa-memory", SWITCH), ACCEPT("--disable-chunked-prefix-cache", SWITCH),
    ACCEPT("--sleep-on-idle", SWITCH),
    ACCEPT("--block-size", VALUE), ACCEPT("--page-size", VALUE), ACCEPT("--swap-space", VALUE),
    ACCEPT("--max-prefill-tokens", VALUE), ACCEPT("--long-prefill-token-threshold", VALUE),
    ACCEPT("--schedule-policy", VALUE), ACCEPT("--schedule-conservativeness", VALUE),
    ACCEPT("--num-continuous-decode-steps", VALUE), ACCEPT("--num-scheduler-steps", VALUE),
    ACCEPT("--scheduler-recv-interval", VALUE), ACCEPT("--stream-interval", VALUE),
    ACCEPT("--prefix-caching-hash-algo", VALUE), ACCEPT("--radix-eviction-policy", VALUE),
    ACCEPT("--swa-full-tokens-ratio", VALUE), ACCEPT("--mamba-cache-mode", VALUE),
    ACCEPT("--mamba-block-size", VALUE), ACCEPT("--mamba-full-memory-ratio", VALUE),
    ACCEPT("--mamba-scheduler-strategy", VALUE), ACCEPT("--mamba-radix-cache-strategy", VALUE),
    ACCEPT("--mamba-track-interval", VALUE), ACCEPT("--api-server-count", VALUE),
    ACCEPT("-asc", VALUE),

    /* Images, audio and video: a request that has one is refused. */
    ACCEPT("--language-model-only", SWITCH), ACCEPT("--disable-multimodal", SWITCH),
    ACCEPT("--skip-mm-profiling", SWITCH), ACCEPT("--disable-mm-preprocessor-cache", SWITCH),
    ACCEPT("--disable-chunked-mm-input", SWITCH), ACCEPT("--mm-enable-dp-encoder", SWITCH),
    ACCEPT("--keep-mm-feature-on-device", SWITCH),
    ACCEPT("--mm-encoder-tp-mode", VALUE), ACCEPT("--mm-encoder-attn-backend", VALUE),
    ACCEPT("--mm-attention-backend", VALUE), ACCEPT("--mm-processor-cache-gb", VALUE),
    ACCEPT("--mm-processor-cache-type", VALUE), ACCEPT("--allowed-local-media-path", VALUE),
    ACCEPT("--limit-mm-per-prompt", JSON), ACCEPT("--limit-mm-data-per-request", JSON),
    ACCEPT("--mm-processor-kwargs", JSON), ACCEPT("--media-io-kwargs", JSON),
    ACCEPT("--mm-process-config", JSON),
    ACCEPT("--allowed-media-domains", LIST),
    NOTE("--enable-multimodal", SWITCH, text_only),

    /* Logs */
    ACCEPT("--disable-log-stats", SWITCH), ACCEPT("--disable-log-requests", SWITCH),
    ACCEPT("--enable-log-requests", SWITCH), ACCEPT("--log-requests", SWITCH),
    ACCEPT("--show-time-cost", SWITCH), ACCEPT("--disable-fastapi-docs", SWITCH),
    ACCEPT("--enable-mfu-metrics", SWITCH), ACCEPT("--aggregate-engine-logging", SWITCH),
    ACCEPT("--log-level", VALUE), ACCEPT("--log-level-http", VALUE),
    ACCEPT("--log-requests-level", VALUE), ACCEPT("--uvicorn-log-level", VALUE),
    ACCEPT("--max-log-len", VALUE), ACCEPT("--decode-log-interval", VALUE),

    /* `berth serve` has flags of its own by these names. */
    {"--max-logprobs", OPTION_IGNORED, .scope = BERTH_KEYWORD_ONLY},
    {"--served-model-name", OPTION_IGNORED, .scope = BERTH_KEYWORD_ONLY},

    /* ---- Accepted with a note: the answers are the same, but the user expects something */
    NOTE("--enable-multi-layer-eagle", SWITCH, other_speculation),
    NOTE("--speculative-algorithm", VALUE, other_speculation),
    NOTE("--speculative-algo", VALUE, other_speculation),
    NOTE("--speculative-draft-model-path", VALUE, other_speculation),
    NOTE("--speculative-draft-model", VALUE, other_speculation),
    NOTE("--speculative-draft-model-quantization", VALUE, other_speculation),
    NOTE("--speculative-num-steps", VALUE, other_speculation),
    NOTE("--speculative-eagle-topk", VALUE, other_speculation),
    NOTE("--speculative-num-draft-tokens", VALUE, other_speculation),
    NOTE("--speculative-attention-mode", VALUE, other_speculation),
    NOTE("--speculative-draft-attention-backend", VALUE, other_speculation),
    NOTE("--speculative-moe-runner-backend", VALUE, other_speculation),
    NOTE("--speculative-moe-a2a-backend", VALUE, other_speculation),
    NOTE("--spec-model", VALUE, other_speculation),
    NOTE("--speculative-model", VALUE, other_speculation),
    NOTE("--num-speculative-tokens", VALUE, other_speculation),
    NOTE("--enable-hierarchical-cache", SWITCH, one_cache),
    NOTE("--hicache-ratio", VALUE, one_cache), NOTE("--hicache-size", VALUE, one_cache),
    NOTE("--hicache-write-policy", VALUE, one_cache),
    NOTE("--hicache-io-backend", VALUE, one_cache), NOTE("--hicache-mem-layout", VALUE, one_cache),
    NOTE("--kv-offloading-size", VALUE, one_cache),
    NOTE("--kv-offloading-backend", VALUE, one_cache),
    NOTE("--enable-custom-logit-processor", SWITCH, refused_later),
    NOTE("--enable-prompt-embeds", SWITCH, refused_later),
    NOTE("--enable-return-hidden-states", SWITCH, refused_later),
    NOTE("--tool-server", VALUE, no_tools),
    NOTE("--enable-trace", SWITCH, no_traces),
    NOTE("--otlp-traces-endpoint", VALUE, no_traces),
    NOTE("--profiler-config", JSON, no_traces),

    /* ---- Refused, unless off, empty, or one of the values given here */
    ONLY("--pipeline-parallel-size", "1", no_layer_split),
    ONLY("--prefill-context-parallel-size", "1", no_layer_split),
    ONLY("--nnodes", "1", one_host),
    ONLY("--node-rank", "0", one_host),
    ONLY("--data-parallel-rank", "0", one_host),
    ONLY("--data-parallel-start-rank", "0", one_host),
    REFUSE("--headless", SWITCH, one_host), REFUSE("--data-parallel-hybrid-lb", SWITCH, one_host),
    REFUSE("--data-parallel-external-lb", SWITCH, one_host),
    ONLY("--base-gpu-id", "0", choose_gpus),
    ONLY("--gpu-id-step", "1", choose_gpus),
    REFUSE("--device-ids", VALUE, choose_gpus),
    ONLY("--disaggregation-mode", "null", one_engine),
    REFUSE("--disaggregation-transfer-backend", VALUE, one_engine),
    REFUSE("--disaggregation-ib-device", VALUE, one_engine),
    REFUSE("--disaggregation-bootstrap-port", VALUE, one_engine),
    REFUSE("--hicache-storage-backend", VALUE, one_engine),
    REFUSE("--kv-transfer-config", JSON, one_engine),
    REFUSE("--kv-events-config", JSON, one_engine),
    ONLY("--cpu-offload-gb", "0|0.0", no_offload),
    ONLY("--offload-group-size", "0|-1", no_offload),
    REFUSE("--kt-weight-path", VALUE, no_offload),
    REFUSE("--enable-lora", SWITCH, no_lora),
    REFUSE("--max-loras", VALUE, no_lora), REFUSE("--max-lora-rank", VALUE, no_lora),
    REFUSE("--lora-modules", LIST, no_lora), REFUSE("--lora-paths", LIST, no_lora),
    ONLY("--runner", "auto|generate", only_generates),
    ONLY("--task", "auto|generate", only_generates),
    ONLY("--convert", "auto|none", only_generates),
    REFUSE("--is-embedding", SWITCH, only_generates),
    REFUSE("--pooler-config", JSON, only_generates),
    ONLY("--mamba-cache-dtype", "auto|float32", float_states),
    ONLY("--mamba-ssm-cache-dtype", "auto|float32", float_states),
    ONLY("--mamba-ssm-dtype", "auto|float32", float_states),
    REFUSE("--worker-cls", VALUE, no_plugins), REFUSE("--worker-extension-cls", VALUE, no_plugins),
    REFUSE("--scheduler-cls", VALUE, no_plugins), REFUSE("--middleware", VALUE, no_plugins),
    REFUSE("--logits-processors", LIST, no_plugins),
    REFUSE("--allow-credentials", SWITCH, use_proxy),
    REFUSE("--ssl-keyfile", VALUE, use_proxy), REFUSE("--ssl-certfile", VALUE, use_proxy),
    REFUSE("--ssl-ca-certs", VALUE, use_proxy), REFUSE("--root-path", VALUE, use_proxy),
    REFUSE("--uds", VALUE, use_proxy), REFUSE("--allowed-origins", VALUE, use_proxy),
    REFUSE("--enable-force-include-usage", SWITCH, ask_for_usage),
    REFUSE("--stream-response-default-include-usage", SWITCH, ask_for_usage),
    REFUSE("--incremental-streaming-output", SWITCH, whole_text),
    REFUSE("--stream-output", SWITCH, whole_text),
    ONLY("--guided-decoding-backend", "auto|xgrammar", only_xgrammar),
    ONLY("--grammar-backend", "auto|xgrammar", only_xgrammar),
    {"--structured-outputs-config", OPTION_OBJECT, JSON, .scope = BERTH_UNLISTED_FLAG,
     .advice = "backend and reasoning_parser"},
    {"--structured-outputs-config.backend", OPTION_UNSUPPORTED, .scope = BERTH_KEYWORD_ONLY,
     .harmless = "auto|xgrammar", .advice = only_xgrammar},
    {"--structured-outputs-config.reasoning_parser", OPTION_IGNORED, .scope = BERTH_KEYWORD_ONLY},
    ONLY("--tokenizer-mode", "auto|hf|slow",
         "Berth reads tokenizer.json; a format of chats goes in --chat-template"),
    ONLY("--config-format", "auto|hf", "Berth reads config.json, as transformers writes it"),
    ONLY("--chat-template-content-format", "auto|string",
         "Berth gives a template each message's text as one string"),
    ONLY("--response-role", "assistant", "an answer's role is always assistant"),
    ONLY("--scheduling-policy", "fcfs", in_order),
    REFUSE("--enable-priority-scheduling", SWITCH, in_order),
    ONLY("--weight-version", "default",
         "a version is named by an update, or by POST /update_weight_version"),
    REFUSE("--config", VALUE, "Berth reads no file of flags; give them on the command line"),
    REFUSE("--hf-config-path", VALUE,
           "Berth reads the model's own config.json; change it with --hf-overrides"),
    REFUSE("--disable-sliding-window", SWITCH,
           "Berth follows config.json; change that with --hf-overrides"),
    REFUSE("--tokenizer-revision", VALUE, "the tokenizer comes with the model, from --revision"),
    REFUSE("--num-gpu-blocks-override", VALUE,
           "Berth counts the KV cache in tokens; use --max-total-tokens"),
    REFUSE("--calculate-kv-scales", SWITCH, "Berth has no FP8 KV cache"),
    REFUSE("--quantization-config", JSON,
           "Berth rounds float weights only with --quantization int8 or int4"),
    REFUSE("--preferred-sampling-params", JSON,
           "Berth takes default sampling from --override-generation-config"),
    REFUSE("--masked-token-ids", LIST, "Berth masks tokens for each request, by its logit_bias"),
    REFUSE("--return-sampling-mask", SWITCH, "outside a server, SamplingParams asks for it"),
    REFUSE("--allow-auto-truncate", SWITCH,
           "Berth cuts a prompt only if its request has truncate_prompt_tokens"),
    REFUSE("--exclude-tools-when-tool-choice-none", SWITCH,
           "a request's tools always reach the template; send none"),
    REFUSE("--enable-weights-cpu-backup", SWITCH,
           "a release drops the weights; /sleep?level=1 keeps them"),
    REFUSE("--sleep-preserve-parameter-names", LIST,
           "Berth keeps those that --frozen-tensors names"),
    REFUSE("--rl-on-policy-target", VALUE,
           "Berth's kernels are its own, and don't give a trainer's bits"),
};
/* clang-format on */

const size_t foreign_option_count = COUNT_OF(foreign_options);
