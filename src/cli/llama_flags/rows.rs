//! Every flag and variable of llama-server, llama-cli and llama-completion, and what preheat does with it.
//!
//! The command line, the environment, presets and the tables in `docs/flags.md` all come from these rows.
//! `scripts/compare_flags.py` checks them against llama.cpp's source.

mod speculation;

use speculation::SPECULATION;

use super::table::Handling::{self, As, Ignore, Own, Refuse, Usual};
use super::table::Neutral::{AtMost, Below, Equal, Never, Words};
use super::table::{Flag, Query, Scope, Section, flag};

#[rustfmt::skip]
pub const SECTIONS: &[Section] = &[
    Section { title: "The model", scope: Scope::All, flags: MODEL },
    Section { title: "Memory and threads", scope: Scope::All, flags: MEMORY },
    Section { title: "GPUs", scope: Scope::All, flags: GPUS },
    Section { title: "Sampling", scope: Scope::RunAndServe, flags: SAMPLING },
    Section { title: "Answers", scope: Scope::RunAndServe, flags: ANSWERS },
    Section { title: "The server", scope: Scope::Serve, flags: SERVER },
    Section { title: "Embeddings", scope: Scope::Serve, flags: EMBEDDINGS },
    Section { title: "Images and sound", scope: Scope::Serve, flags: MEDIA },
    Section { title: "Prompts and chats in a terminal", scope: Scope::Run, flags: TERMINAL },
    Section { title: "Logging", scope: Scope::RunAndServe, flags: LOGGING },
    Section { title: "Help", scope: Scope::All, flags: HELP },
    // This is the last, because it ends with prefixes.
    Section { title: "Speculation", scope: Scope::All, flags: SPECULATION },
];

const fn refuse(remedy: &'static str) -> Handling {
    Refuse(remedy, Never)
}

const NO_EFFECT: Handling = Ignore("no effect in preheat");
const ALWAYS_ON: Handling = Ignore("preheat always does that");

const MERGE: Handling = refuse("merge it into the model first");
const BUILT_IN: Handling = refuse("name the model with -hf");

#[rustfmt::skip]
const MODEL: &[Flag] = &[
    flag("-m --model PATH", "LLAMA_ARG_MODEL", Own),
    flag("-hf -hfr --hf --hf-repo REPO", "LLAMA_ARG_HF_REPO", Own),
    flag("-hff --hf-file FILE", "LLAMA_ARG_HF_FILE", Own),
    flag("-hft --hf-token TOKEN", "HF_TOKEN", Own),
    flag("-mu --model-url URL", "LLAMA_ARG_MODEL_URL", As("--hf-repo")),
    flag("-dr --docker-repo REPO", "LLAMA_ARG_DOCKER_REPO", refuse("use -hf, or -m with the file")),
    flag("--offline", "LLAMA_ARG_OFFLINE LLAMA_OFFLINE", Own),
    flag("--override-kv LIST", "", Own),
    flag("--check-tensors", "", Ignore("`preheat warmup --verify` checks every expert")),
    flag("--rope-scaling TYPE", "LLAMA_ARG_ROPE_SCALING_TYPE", Own),
    flag("--rope-scale X", "LLAMA_ARG_ROPE_SCALE", Own),
    flag("--rope-freq-base X", "LLAMA_ARG_ROPE_FREQ_BASE", Own),
    flag("--rope-freq-scale X", "LLAMA_ARG_ROPE_FREQ_SCALE", Own),
    flag("--yarn-orig-ctx N", "LLAMA_ARG_YARN_ORIG_CTX", Own),
    flag("--yarn-ext-factor X", "LLAMA_ARG_YARN_EXT_FACTOR", Own),
    flag("--yarn-attn-factor X", "LLAMA_ARG_YARN_ATTN_FACTOR", Own),
    flag("--yarn-beta-slow X", "LLAMA_ARG_YARN_BETA_SLOW", Own),
    flag("--yarn-beta-fast X", "LLAMA_ARG_YARN_BETA_FAST", Own),
    flag("--lora PATH", "", MERGE),
    flag("--lora-scaled LIST", "", MERGE),
    flag("--lora-init-without-apply", "", NO_EFFECT),
    flag("--control-vector PATH", "", MERGE),
    flag("--control-vector-scaled LIST", "", MERGE),
    flag("--control-vector-layer-range START END", "", NO_EFFECT),
    flag("--gpt-oss-20b-default", "", refuse("use -hf ggml-org/gpt-oss-20b-GGUF --temp 1 --top-p 1 --top-k 0 --min-p 0.01")),
    flag("--gpt-oss-120b-default", "", refuse("use -hf ggml-org/gpt-oss-120b-GGUF --temp 1 --top-p 1 --top-k 0 --min-p 0.01")),
    flag("--embd-gemma-default", "", BUILT_IN),
    flag("--fim-qwen-1.5b-default", "", BUILT_IN),
    flag("--fim-qwen-3b-default", "", BUILT_IN),
    flag("--fim-qwen-7b-default", "", BUILT_IN),
    flag("--fim-qwen-7b-spec", "", BUILT_IN),
    flag("--fim-qwen-14b-spec", "", BUILT_IN),
    flag("--fim-qwen-30b-default", "", BUILT_IN),
    flag("--vision-gemma-4b-default", "", BUILT_IN),
    flag("--vision-gemma-12b-default", "", BUILT_IN),
];

const AFFINITY: Handling = Ignore("preheat keeps to the CPUs that taskset allows");
const PRIORITY: Handling = Ignore("nice sets the priority");
const CHECKPOINTS: Handling = Ignore("there are as many checkpoints as --cache-ram holds");
const SHARED_CACHE: Handling = Ignore("all requests share one KV cache");

#[rustfmt::skip]
const MEMORY: &[Flag] = &[
    flag("-c --ctx-size N", "LLAMA_ARG_CTX_SIZE", Own),
    flag("-b --batch-size N", "LLAMA_ARG_BATCH", Own),
    flag("-ub --ubatch-size N", "LLAMA_ARG_UBATCH", Own),
    flag("-np --parallel N", "LLAMA_ARG_N_PARALLEL", Own),
    flag("-cram --cache-ram SIZE", "LLAMA_ARG_CACHE_RAM", Own),
    flag("-ctk --cache-type-k TYPE", "LLAMA_ARG_CACHE_TYPE_K", Own),
    flag("-ctv --cache-type-v TYPE", "LLAMA_ARG_CACHE_TYPE_V", Own),
    flag("-fit --fit [on|off]", "LLAMA_ARG_FIT", Own),
    flag("-fitc --fit-ctx N", "LLAMA_ARG_FIT_CTX", Own),
    flag("-lm --load-mode MODE", "LLAMA_ARG_LOAD_MODE", Own),
    flag("--mmap", "LLAMA_ARG_MMAP", As("--load-mode=mmap")).or("--no-mmap", Own),
    flag("--mlock", "LLAMA_ARG_MLOCK", Own),
    flag("-dio --direct-io", "LLAMA_ARG_DIO", As("--load-mode=dio")).or("-ndio --no-direct-io", Usual),
    flag("--numa HOW", "LLAMA_ARG_NUMA", Own),
    flag("--warmup", "", Usual).or("--no-warmup", Own),
    flag("-t --threads N", "LLAMA_ARG_THREADS", Own),
    flag("-tb --threads-batch N", "", Own),
    flag("-C --cpu-mask MASK", "", AFFINITY),
    flag("-Cr --cpu-range RANGE", "", AFFINITY),
    flag("--cpu-strict N", "", AFFINITY),
    flag("-Cb --cpu-mask-batch MASK", "", AFFINITY),
    flag("-Crb --cpu-range-batch RANGE", "", AFFINITY),
    flag("--cpu-strict-batch N", "", AFFINITY),
    flag("--prio N", "", PRIORITY),
    flag("--prio-batch N", "", PRIORITY),
    flag("--poll N", "", NO_EFFECT),
    flag("--poll-batch N", "", NO_EFFECT),
    flag("-fa --flash-attn [on|off|auto]", "LLAMA_ARG_FLASH_ATTN", NO_EFFECT),
    flag("-kvu --kv-unified", "LLAMA_ARG_KV_UNIFIED", SHARED_CACHE).or("-no-kvu --no-kv-unified", SHARED_CACHE),
    flag("-ctxcp --ctx-checkpoints --swa-checkpoints N", "LLAMA_ARG_CTX_CHECKPOINTS", CHECKPOINTS),
    flag("-cms --checkpoint-min-step N", "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT", CHECKPOINTS),
    flag("--swa-full", "LLAMA_ARG_SWA_FULL", NO_EFFECT),
    flag("-dt --defrag-thold X", "LLAMA_ARG_DEFRAG_THOLD", NO_EFFECT),
    flag("--repack", "LLAMA_ARG_REPACK", NO_EFFECT).or("-nr --no-repack", Usual),
    flag("-lzm --lazy-mode MODE", "LLAMA_ARG_LAZY_MODE", NO_EFFECT),
    flag("--perf", "LLAMA_ARG_PERF", NO_EFFECT).or("--no-perf", NO_EFFECT),
];

#[rustfmt::skip]
const GPUS: &[Flag] = &[
    flag("-dev --device LIST", "LLAMA_ARG_DEVICE", Own),
    flag("-ngl --gpu-layers --n-gpu-layers N", "LLAMA_ARG_N_GPU_LAYERS", Own),
    flag("-sm --split-mode MODE", "LLAMA_ARG_SPLIT_MODE", Own),
    flag("-ts --tensor-split LIST", "LLAMA_ARG_TENSOR_SPLIT", Own),
    flag("-mg --main-gpu INDEX", "LLAMA_ARG_MAIN_GPU", Own),
    flag("-fitt --fit-target LIST", "LLAMA_ARG_FIT_TARGET", Own),
    flag("-ot --override-tensor LIST", "LLAMA_ARG_OVERRIDE_TENSOR", Own),
    flag("-cmoe --cpu-moe", "LLAMA_ARG_CPU_MOE", Own),
    flag("-ncmoe --n-cpu-moe N", "LLAMA_ARG_N_CPU_MOE", Own),
    flag("-ncffn --n-cpu-ffn N", "LLAMA_ARG_N_CPU_FFN", Ignore("dense layers are placed whole, by -ngl")),
    flag("-kvo --kv-offload", "LLAMA_ARG_KV_OFFLOAD", Usual)
        .or("-nkvo --no-kv-offload", Ignore("a KV cache stays with its layer; -ngl moves both")),
    flag("--op-offload", "", Usual).or("--no-op-offload", Ignore("--upload-tokens says when experts are uploaded")),
    flag("--no-host", "LLAMA_ARG_NO_HOST", NO_EFFECT),
    flag("--pipeline-parallel [on|off]", "", NO_EFFECT),
    flag("--rpc LIST", "LLAMA_ARG_RPC", refuse("preheat runs on one machine, and reads what does not fit from disk")),
];

const OTHER_SAMPLER: &str = "use --temp, --min-p, --top-n-sigma, XTC or DRY";
const SAMPLER_IS_OFF: Handling = Ignore("that sampler is off");

#[rustfmt::skip]
const SAMPLING: &[Flag] = &[
    flag("--temp --temperature X", "LLAMA_ARG_TEMPERATURE", Own),
    flag("--top-k N", "LLAMA_ARG_TOP_K", Own),
    flag("--top-p X", "LLAMA_ARG_TOP_P", Own),
    flag("--min-p X", "LLAMA_ARG_MIN_P", Own),
    flag("--repeat-penalty X", "LLAMA_ARG_REPEAT_PENALTY", Own),
    flag("--repeat-last-n N", "", Own),
    flag("--presence-penalty X", "LLAMA_ARG_PRESENCE_PENALTY", Own),
    flag("--frequency-penalty X", "LLAMA_ARG_FREQUENCY_PENALTY", Own),
    flag("-s --seed N", "", Own),
    flag("--ignore-eos", "", Own),
    flag("-l --logit-bias BIAS", "", Own),
    flag("--samplers LIST", "", Own),
    flag("--sampler-seq --sampling-seq LETTERS", "", Own),
    flag("--top-nsigma --top-n-sigma X", "", Own),
    flag("--typical --typical-p X", "", Own),
    flag("--xtc-probability X", "", Own),
    flag("--xtc-threshold X", "", Own),
    flag("--dry-multiplier X", "", Own),
    flag("--dry-base X", "", Own),
    flag("--dry-allowed-length N", "", Own),
    flag("--dry-penalty-last-n N", "", Own),
    flag("--dry-sequence-breaker TEXT", "", Own),
    flag("--adaptive-target X", "", Refuse(OTHER_SAMPLER, Below(0.0))),
    flag("--adaptive-decay X", "", SAMPLER_IS_OFF),
    flag("--dynatemp-range X", "", Refuse(OTHER_SAMPLER, AtMost(0.0))),
    flag("--dynatemp-exp X", "", SAMPLER_IS_OFF),
    flag("--mirostat N", "", Refuse(OTHER_SAMPLER, Equal(0.0))),
    flag("--mirostat-lr X", "", SAMPLER_IS_OFF),
    flag("--mirostat-ent X", "", SAMPLER_IS_OFF),
    flag("-bs --backend-sampling", "LLAMA_ARG_BACKEND_SAMPLING", NO_EFFECT),
];

#[rustfmt::skip]
const ANSWERS: &[Flag] = &[
    flag("-n --predict --n-predict N", "LLAMA_ARG_N_PREDICT", Own),
    flag("-r --reverse-prompt TEXT", "", Own),
    flag("-e --escape", "", Own).or("--no-escape", Own),
    flag("-j --json-schema SCHEMA", "", Own),
    flag("-jf --json-schema-file PATH", "", Own),
    flag("--grammar GRAMMAR", "", Own),
    flag("--grammar-file PATH", "", Own),
    flag("--chat-template TEMPLATE", "LLAMA_ARG_CHAT_TEMPLATE", Own),
    flag("--chat-template-file PATH", "LLAMA_ARG_CHAT_TEMPLATE_FILE", Own),
    flag("--chat-template-kwargs JSON", "LLAMA_ARG_CHAT_TEMPLATE_KWARGS LLAMA_CHAT_TEMPLATE_KWARGS", Own),
    flag("--jinja", "LLAMA_ARG_JINJA", ALWAYS_ON).or("--no-jinja", refuse("name another template with --chat-template")),
    flag("-rea --reasoning [on|off|auto]", "LLAMA_ARG_REASONING", Own),
    flag("--reasoning-effort LEVEL", "LLAMA_ARG_REASONING_EFFORT", Own),
    flag("--reasoning-budget N", "LLAMA_ARG_THINK_BUDGET", Own),
    flag("--reasoning-budget-message TEXT", "LLAMA_ARG_THINK_BUDGET_MESSAGE", Own),
    flag("--reasoning-preserve", "LLAMA_ARG_REASONING_PRESERVE", Own).or("--no-reasoning-preserve", Own),
    flag("--reasoning-format FORMAT", "LLAMA_ARG_THINK",
        Refuse("reasoning always goes to reasoning_content; drop the flag", Words(&["auto", "deepseek"]))),
    flag("--skip-chat-parsing", "LLAMA_ARG_SKIP_CHAT_PARSING", refuse("/v1/completions and `run --raw` give unparsed text"))
        .or("--no-skip-chat-parsing", Usual),
    flag("-sp --special", "", refuse("`run --json` gives the ids of all tokens")),
    flag("--context-shift", "LLAMA_ARG_CONTEXT_SHIFT", refuse("raise -c instead")).or("--no-context-shift", Usual),
    flag("--keep N", "", Ignore("the context is never shifted")),
];

const PROXY: Handling = refuse("put a reverse proxy in front");
const TOOLS: Handling = refuse("the server runs no tools; let the client run them");
const NO_SLOTS: Handling = Ignore("the prompt cache is shared and has no slots");
const PAGE: Handling = Ignore("preheat's page has no such setting");

#[rustfmt::skip]
const SERVER: &[Flag] = &[
    flag("--host ADDRESS", "LLAMA_ARG_HOST", Own),
    flag("--port N", "LLAMA_ARG_PORT", Own),
    flag("-a --alias LIST", "LLAMA_ARG_ALIAS", Own),
    flag("--tags LIST", "LLAMA_ARG_TAGS", NO_EFFECT),
    flag("--api-key LIST", "LLAMA_API_KEY LLAMA_ARG_API_KEY", Own),
    flag("--api-key-file PATH", "LLAMA_ARG_API_KEY_FILE", Own),
    flag("--api-prefix PATH", "LLAMA_ARG_API_PREFIX", Own),
    flag("--cors-origins LIST", "LLAMA_ARG_CORS_ORIGINS", Own),
    flag("--cors-methods LIST", "LLAMA_ARG_CORS_METHODS", Own),
    flag("--cors-headers LIST", "LLAMA_ARG_CORS_HEADERS", Own),
    flag("--cors-credentials", "LLAMA_ARG_CORS_CREDENTIALS", Own).or("--no-cors-credentials", Own),
    flag("--ssl-key-file PATH", "LLAMA_ARG_SSL_KEY_FILE", PROXY),
    flag("--ssl-cert-file PATH", "LLAMA_ARG_SSL_CERT_FILE", PROXY),
    flag("--path FOLDER", "LLAMA_ARG_STATIC_PATH", PROXY),
    flag("--reuse-port", "LLAMA_ARG_REUSE_PORT", Ignore("each server needs a port of its own")),
    flag("-to --timeout SECONDS", "LLAMA_ARG_TIMEOUT", Own),
    flag("--sse-ping-interval SECONDS", "LLAMA_ARG_SSE_PING_INTERVAL", Own),
    flag("--sleep-idle-seconds SECONDS", "", Own),
    flag("--threads-http N", "LLAMA_ARG_THREADS_HTTP", NO_EFFECT),
    flag("--cache-prompt", "LLAMA_ARG_CACHE_PROMPT", Usual).or("--no-cache-prompt", Own),
    flag("--prefill-assistant", "LLAMA_ARG_PREFILL_ASSISTANT", Usual).or("--no-prefill-assistant", Own),
    flag("--cache-reuse N", "LLAMA_ARG_CACHE_REUSE", Ignore("only the start of a prompt is reused")),
    flag("-cb --cont-batching", "LLAMA_ARG_CONT_BATCHING", ALWAYS_ON)
        .or("-nocb --no-cont-batching", Ignore("-np 1 runs one request at a time")),
    flag("--kv-unified-per-slot N", "LLAMA_ARG_KV_UNIFIED_PER_SLOT", Refuse("size the shared context with -c", Equal(0.0))),
    flag("--cache-idle-slots", "LLAMA_ARG_CACHE_IDLE_SLOTS", NO_SLOTS).or("--no-cache-idle-slots", NO_SLOTS),
    flag("--slots", "LLAMA_ARG_ENDPOINT_SLOTS", Usual).or("--no-slots", Ignore("/slots shows only how many requests run")),
    flag("--slot-save-path FOLDER", "", PROMPT_FILE),
    flag("-sps --slot-prompt-similarity X", "", NO_SLOTS),
    flag("--metrics", "LLAMA_ARG_ENDPOINT_METRICS", ALWAYS_ON),
    flag("--props", "LLAMA_ARG_ENDPOINT_PROPS", Ignore("/props can only be read")),
    flag("--spm-infill", "", Ignore("there is no /infill")),
    flag("--ui --webui", "LLAMA_ARG_UI LLAMA_ARG_WEBUI", Usual).or("--no-ui --no-webui", Own),
    flag("--ui-config --webui-config JSON", "LLAMA_ARG_UI_CONFIG", PAGE),
    flag("--ui-config-file --webui-config-file PATH", "LLAMA_ARG_UI_CONFIG_FILE", PAGE),
    flag("--ui-mcp-proxy --webui-mcp-proxy", "LLAMA_ARG_UI_MCP_PROXY", PAGE).or("--no-ui-mcp-proxy --no-webui-mcp-proxy", Usual),
    flag("--tools LIST", "LLAMA_ARG_TOOLS", TOOLS),
    flag("--tools-runtime RUNTIME", "LLAMA_ARG_TOOLS_RUNTIME", NO_EFFECT),
    flag("--mcp-servers-config PATH", "LLAMA_ARG_MCP_SERVERS_CONFIG", TOOLS),
    flag("--mcp-servers-json JSON", "LLAMA_ARG_MCP_SERVERS_JSON", TOOLS),
    flag("-ag --agent", "LLAMA_ARG_AGENT", TOOLS).or("-no-ag --no-agent", Usual),
    flag("--models-preset PATH", "LLAMA_ARG_MODELS_PRESET", Own),
    flag("--models-dir FOLDER", "LLAMA_ARG_MODELS_DIR", Own),
    flag("--models-max N", "LLAMA_ARG_MODELS_MAX", Own),
    flag("--models-autoload", "LLAMA_ARG_MODELS_AUTOLOAD", Usual).or("--no-models-autoload", Own),
];

const NO_MEDIA: Handling = refuse("preheat reads only text; drop the flag");
const ONLY_TEXT: Handling = Ignore("preheat reads and writes only text");

#[rustfmt::skip]
const MEDIA: &[Flag] = &[
    flag("-mm --mmproj PATH", "LLAMA_ARG_MMPROJ", NO_MEDIA),
    flag("-mmu --mmproj-url URL", "LLAMA_ARG_MMPROJ_URL", NO_MEDIA),
    flag("--image --audio --video PATH", "", NO_MEDIA),
    flag("--mmproj-auto", "LLAMA_ARG_MMPROJ_AUTO", ONLY_TEXT).or("--no-mmproj --no-mmproj-auto", Usual),
    flag("--mmproj-offload", "LLAMA_ARG_MMPROJ_OFFLOAD", ONLY_TEXT).or("--no-mmproj-offload", ONLY_TEXT),
    flag("-mmdev --mmproj-device DEVICE", "MTMD_BACKEND_DEVICE", ONLY_TEXT),
    flag("--image-min-tokens N", "LLAMA_ARG_IMAGE_MIN_TOKENS", ONLY_TEXT),
    flag("--image-max-tokens N", "LLAMA_ARG_IMAGE_MAX_TOKENS", ONLY_TEXT),
    flag("--mtmd-batch-max-tokens N", "LLAMA_ARG_MTMD_BATCH_MAX_TOKENS", ONLY_TEXT),
    flag("--video-fps X", "LLAMA_ARG_VIDEO_FPS", ONLY_TEXT),
    flag("--video-timestamp-interval N", "LLAMA_ARG_VIDEO_TIMESTAMP_INTERVAL", ONLY_TEXT),
    flag("--video-ffmpeg-dir FOLDER", "LLAMA_ARG_VIDEO_FFMPEG_DIR", ONLY_TEXT),
    flag("--media-path FOLDER", "", ONLY_TEXT),
];

#[rustfmt::skip]
const EMBEDDINGS: &[Flag] = &[
    flag("--embedding --embeddings", "LLAMA_ARG_EMBEDDINGS", Own),
    flag("--rerank --reranking", "LLAMA_ARG_RERANKING", Own),
    flag("--pooling TYPE", "LLAMA_ARG_POOLING", Own),
    flag("--embd-normalize N", "", Own),
];

const AFFIXES: Handling = refuse("write it in a template for --chat-template");
const PROMPT_FILE: Handling = Ignore("--cache-disk SIZE keeps prompts on disk");

#[rustfmt::skip]
const TERMINAL: &[Flag] = &[
    flag("-p --prompt TEXT", "", Own),
    flag("-f --file PATH", "", Own),
    flag("-bf --binary-file PATH", "", refuse("give a text file with -f")),
    flag("-sys --system-prompt TEXT", "", Own),
    flag("-sysf --system-prompt-file PATH", "", Own),
    flag("-cnv --conversation", "", Usual).or("-no-cnv --no-conversation", As("--raw")),
    flag("-i --interactive", "", Own),
    flag("-if --interactive-first", "", As("--interactive")),
    flag("-st --single-turn", "", Ignore("run ends after the answer to -p or -f")),
    flag("-mli --multiline-input", "", refuse("in a terminal, paste the text or press Alt-Enter; otherwise give it with -f")),
    flag("--in-prefix TEXT", "", AFFIXES),
    flag("--in-suffix TEXT", "", AFFIXES),
    flag("--in-prefix-bos", "", AFFIXES),
    flag("-o --output --output-file PATH", "", refuse("redirect the output with >")),
    flag("--server-base URL", "", refuse("run loads the model itself; use a client of the API")),
    flag("-gan --grp-attn-n N", "LLAMA_ARG_GRP_ATTN_N", Refuse("raise -c instead", Equal(1.0))),
    flag("-gaw --grp-attn-w N", "LLAMA_ARG_GRP_ATTN_W", NO_EFFECT),
    flag("--prompt-cache PATH", "", PROMPT_FILE),
    flag("--prompt-cache-all", "", PROMPT_FILE),
    flag("--prompt-cache-ro", "", PROMPT_FILE),
    flag("--display-prompt", "", NO_EFFECT).or("--no-display-prompt", Usual),
    flag("--show-timings", "LLAMA_ARG_SHOW_TIMINGS", Usual).or("--no-show-timings", Ignore("-lv 2 hides the speeds")),
    flag("--verbose-prompt", "", NO_EFFECT),
    flag("-ptc --print-token-count N", "", NO_EFFECT),
    flag("-co --color [on|off|auto]", "", NO_EFFECT),
    flag("--simple-io", "", NO_EFFECT),
];

#[rustfmt::skip]
const LOGGING: &[Flag] = &[
    flag("-v --verbose --log-verbose", "", Own),
    flag("-lv --verbosity --log-verbosity N", "LLAMA_ARG_LOG_VERBOSITY LLAMA_LOG_VERBOSITY", Own),
    flag("--log-disable", "", Own),
    flag("--log-file PATH", "LLAMA_ARG_LOG_FILE LLAMA_LOG_FILE", Own),
    flag("--log-colors [on|off|auto]", "LLAMA_ARG_LOG_COLORS LLAMA_LOG_COLORS", Own),
    flag("--log-prefix", "LLAMA_ARG_LOG_PREFIX LLAMA_LOG_PREFIX", Own).or("--no-log-prefix", Usual),
    flag("--log-timestamps", "LLAMA_ARG_LOG_TIMESTAMPS LLAMA_LOG_TIMESTAMPS", Own).or("--no-log-timestamps", Usual),
    flag("--log-jsonl", "LLAMA_ARG_LOG_JSONL", Own).or("--no-log-jsonl", Usual),
    flag("--log-prompts-dir FOLDER", "", Ignore("prompts are never logged")),
];

#[rustfmt::skip]
const HELP: &[Flag] = &[
    flag("-h --help --usage", "", Handling::Query(Query { flag: "--help", is_of_subcommand: true })),
    flag("--version", "", Handling::Query(Query { flag: "--version", is_of_subcommand: false })),
    flag("--list-devices", "", Handling::Query(Query { flag: "--list-devices", is_of_subcommand: false })),
    flag("-cl --cache-list", "", Handling::Query(Query { flag: "--cache-list", is_of_subcommand: false })),
    flag("--completion-bash", "", refuse("use `preheat completions bash`")),
];
