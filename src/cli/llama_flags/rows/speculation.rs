//! The rows of the flags for speculative decoding.

use super::{AFFINITY, PRIORITY};
use crate::cli::llama_flags::table::Handling::{self, As, Ignore, Own, Usual};
use crate::cli::llama_flags::table::{Flag, flag};

const NO_CACHE_FILE: Handling = Ignore("the lookup reads only the request's own tokens");
const NO_TUNING: Handling = Ignore("preheat's speculation has no such setting");
const RENAMED: Handling = Ignore("use --spec-draft-n-max and --spec-draft-n-min");
const MATCH: Handling = As("--spec-ngram-mod-n-match");
const LENGTH: Handling = As("--spec-ngram-mod-n-max");
const HITS: Handling = As("--spec-ngram-simple-min-hits");

#[rustfmt::skip]
pub const SPECULATION: &[Flag] = &[
    flag("--spec-type LIST", "LLAMA_ARG_SPEC_TYPE", Own),
    flag("--spec-default", "", Own),
    flag("--spec-draft-n-max N", "LLAMA_ARG_SPEC_DRAFT_N_MAX", Own),
    flag("--spec-draft-n-min N", "LLAMA_ARG_SPEC_DRAFT_N_MIN", Own),
    flag("--spec-draft-p-min --draft-p-min X", "LLAMA_ARG_SPEC_DRAFT_P_MIN", Own),
    flag("-ctkd --spec-draft-type-k --cache-type-k-draft TYPE", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K", Own),
    flag("-ctvd --spec-draft-type-v --cache-type-v-draft TYPE", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V", Own),
    flag("-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft N", "LLAMA_ARG_N_GPU_LAYERS_DRAFT", Own),
    flag("-cmoed --spec-draft-cpu-moe --cpu-moe-draft", "LLAMA_ARG_SPEC_DRAFT_CPU_MOE", Own),
    flag("--spec-ngram-mod-n-match N", "", Own),
    flag("--spec-ngram-mod-n-max N", "", Own),
    flag("--spec-ngram-mod-n-min N", "", Own),
    flag("--spec-ngram-simple-size-n N", "", MATCH),
    flag("--spec-ngram-simple-size-m N", "", LENGTH),
    flag("--spec-ngram-simple-min-hits N", "", Own),
    flag("--spec-ngram-map-k-size-n N", "", MATCH),
    flag("--spec-ngram-map-k-size-m N", "", LENGTH),
    flag("--spec-ngram-map-k-min-hits N", "", HITS),
    flag("--spec-ngram-map-k4v-size-n N", "", MATCH),
    flag("--spec-ngram-map-k4v-size-m N", "", LENGTH),
    flag("--spec-ngram-map-k4v-min-hits N", "", HITS),
    flag("--spec-ngram-size-n N", "", MATCH),
    flag("--spec-ngram-size-m N", "", LENGTH),
    flag("--spec-ngram-min-hits N", "", HITS),
    flag("--spec-draft-adaptive", "", As("--spec-adapt=on")),
    flag("--draft --draft-n --draft-max N", "LLAMA_ARG_DRAFT_MAX", RENAMED),
    flag("--draft-min --draft-n-min N", "LLAMA_ARG_DRAFT_MIN", RENAMED),
    flag("-md --spec-draft-model --model-draft PATH", "LLAMA_ARG_SPEC_DRAFT_MODEL", Own),
    flag("-hfd -hfrd --spec-draft-hf --hf-repo-draft REPO", "LLAMA_ARG_SPEC_DRAFT_HF_REPO", Own),
    flag("-cd --ctx-size-draft N", "", Ignore("a draft model has the model's context")),
    flag("--spec-replace TARGET DRAFT", "", Ignore("a draft model must have the model's vocabulary")),
    flag("-lcs --lookup-cache-static PATH", "", NO_CACHE_FILE),
    flag("-lcd --lookup-cache-dynamic PATH", "", NO_CACHE_FILE),
    flag("-devd --spec-draft-device --device-draft LIST", "", NO_TUNING),
    flag("-otd --spec-draft-override-tensor --override-tensor-draft LIST", "", NO_TUNING),
    flag("-ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft N", "LLAMA_ARG_SPEC_DRAFT_N_CPU_MOE", NO_TUNING),
    flag("-td --spec-draft-threads --threads-draft N", "", NO_TUNING),
    flag("-tbd --spec-draft-threads-batch --threads-batch-draft N", "", NO_TUNING),
    flag("-Cd --spec-draft-cpu-mask --cpu-mask-draft MASK", "", AFFINITY),
    flag("-Crd --spec-draft-cpu-range --cpu-range-draft RANGE", "", AFFINITY),
    flag("--spec-draft-cpu-strict --cpu-strict-draft N", "", AFFINITY),
    flag("-Cbd --spec-draft-cpu-mask-batch --cpu-mask-batch-draft MASK", "", AFFINITY),
    flag("--spec-draft-cpu-strict-batch --cpu-strict-batch-draft N", "", AFFINITY),
    flag("--spec-draft-prio --prio-draft N", "", PRIORITY),
    flag("--spec-draft-prio-batch --prio-batch-draft N", "", PRIORITY),
    flag("--spec-draft-poll --poll-draft N", "", NO_TUNING),
    flag("--spec-draft-poll-batch --poll-batch-draft N", "", NO_TUNING),
    flag("--spec-draft-p-split --draft-p-split X", "LLAMA_ARG_SPEC_DRAFT_P_SPLIT", NO_TUNING),
    flag("--spec-draft-backend-sampling", "LLAMA_ARG_SPEC_DRAFT_BACKEND_SAMPLING", NO_TUNING)
        .or("--no-spec-draft-backend-sampling", Usual),
    flag("--spec-synth-len X", "LLAMA_ARG_SPEC_SYNTH_LEN", NO_TUNING),
    flag("--spec-synth-rates LIST", "LLAMA_ARG_SPEC_SYNTH_RATES", NO_TUNING),
    // Forks add many of these, and none can change the text.
    flag("--spec-* --no-spec-* --draft-* [VALUE]", "", NO_TUNING),
];
