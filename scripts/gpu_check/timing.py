"""The steps `vram`, `hybrid` and `cpu`: prefill and decode of the large model, in three placements."""

from . import model
from .bench import Row, Workload
from .logits import Comparison
from .process import Failure
from .step import Step, experts_on_card


def run_in_vram(step: Step) -> None:
    time_on_card(step, placement=())


def run_hybrid(step: Step) -> None:
    time_on_card(step, placement=step.settings.scale.hybrid_flags)


def run_on_cpu(step: Step) -> None:
    scale = step.settings.scale
    most = step.settings.threads
    rows = step.result.figures["preheat"] = []
    # The slowest come last, so that running out of time loses the least.
    for threads in sorted({most, *(1 << power for power in range(most.bit_length()))}, reverse=True):
        workload = Workload((scale.cpu_prompt,), scale.cpu_decode_tokens, 0, threads, scale.cpu_repetitions)
        flags = ["-m", step.settings.model, "--no-profile", "-dev", "none", *workload.flags()]
        for name, row in workload.rows(step.preheat("bench", *flags)).items():
            rows.append(row)
            step.say(f"{name} with -t {threads}: {row['avg_ts']:.1f} tokens/s")


def time_on_card(step: Step, placement: tuple[str, ...]) -> None:
    settings = step.settings
    scale = settings.scale
    figures = step.result.figures
    flags = ["-m", settings.model, "--no-profile", "-dev", settings.card, *placement]
    description = model.describe(step)

    context = max(scale.depths) + max(*scale.prompts, scale.decode_tokens)
    plan = figures["plan"] = step.preheat("plan", "--json", "-c", context, *flags).json()
    if not plan["gpus"] or plan["host"]["layers"] or plan["host"]["head"]:
        raise Failure(f"the plan leaves dense layers on the CPU, so {settings.card} is missing or too small")
    (card,) = plan["gpus"]
    if not placement and card["experts"] != description["experts_total"]:
        raise Failure(
            f"only {card['experts']} of {description['experts_total']} experts fit on {settings.card}"
        )

    # A model that computes garbage may route to few experts, and then looks fast.
    Comparison(step, settings.model, placement, scale.logits_tolerance).run()

    layer_bytes = model.expert_bytes_by_layer(description)
    cpu_layers = layers_for_cpu(layer_bytes, card["expert_bytes"])
    figures["expert_vram_bytes"] = {"preheat": card["expert_bytes"]}
    figures["preheat"] = []
    if settings.llama_bench:
        figures["expert_vram_bytes"]["llama_bench"] = sum(layer_bytes[cpu_layers:])
        figures |= {"llama_bench": [], "ratios": {}}
    else:
        step.say("no --llama-bench was given, so there is no comparison")

    # A benchmark prints only at its end, so each depth is a run of its own.
    for depth in scale.depths:
        workload = Workload(scale.prompts, scale.decode_tokens, depth, settings.threads, scale.repetitions)
        output = step.preheat("bench", "-c", context, *flags, *workload.flags())
        if (held := experts_on_card(output, settings.card)) != card["experts"]:
            step.fail(f"bench had {held} experts on {settings.card}, and the plan has {card['experts']}")
        rows = workload.rows(output)
        figures["preheat"] += rows.values()
        for name, row in rows.items():
            step.say(f"{name}: {row['avg_ts']:.1f} tokens/s")
        if settings.llama_bench:
            try:
                compare_with_llama(step, workload, cpu_layers, rows)
            except Failure as failure:
                step.fail(str(failure))


def layers_for_cpu(layer_bytes: list[int], vram_bytes: int) -> int:
    """The largest --n-cpu-moe that leaves llama.cpp at least `vram_bytes` of experts in VRAM."""
    counts = range(len(layer_bytes) + 1)
    return max((count for count in counts if sum(layer_bytes[count:]) >= vram_bytes), default=0)


def compare_with_llama(step: Step, workload: Workload, cpu_layers: int, ours: dict[str, Row]) -> None:
    # With -ts 1, its first card gets everything.
    flags = ["-m", step.settings.model, "-ngl", 999, "-ts", 1, "--n-cpu-moe", cpu_layers, "-fa", 1]
    # No timed batch is longer than 512. The larger one only fills the context sooner.
    flags += ["-ub", 2048, *workload.flags()]
    output = step.runner.run(*step.settings.llama_bench, *flags)
    output.require_success()
    for name, row in workload.rows(output).items():
        # A build without that back end, or one that finds no card, accepts -ngl and runs on the CPU.
        if step.settings.platform not in row["backends"] or not row["gpu_info"]:
            raise Failure(f"llama-bench ran on the CPU; its back ends are {row['backends']}")
        ratio = ours[name]["avg_ts"] / row["avg_ts"]
        step.result.figures["llama_bench"].append(row)
        step.result.figures["ratios"][name] = ratio
        step.say(f"{name} in llama.cpp: {row['avg_ts']:.1f} tokens/s; preheat is {ratio:.2f}x that")
