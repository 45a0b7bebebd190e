"""The sizes of the work: those for a real card, and small ones for trying gpu-check on the fake driver."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    name: str
    # A family of make_shaped_model.py.
    family: str
    # The filter that chooses among the tests of the `cli` binary.
    tests: str
    measures_kernels: bool
    # The most by which a token's logits may differ from the CPU's, as a share of their norm. The devices
    # round activations in different ways, and in the large model that also changes some of the routing.
    logits_tolerance: float
    # The flags by which the `hybrid` step keeps most experts off the card.
    hybrid_flags: tuple[str, ...]
    # The values of -p, -n, -d and -r in the steps `vram` and `hybrid`.
    prompts: tuple[int, ...]
    decode_tokens: int
    depths: tuple[int, ...]
    repetitions: int
    # The same for the `cpu` step, which has less to do since one thread is slow.
    cpu_prompt: int
    cpu_decode_tokens: int
    cpu_repetitions: int


FULL = Scale(
    name="full",
    family="qwen3.6-35b-a3b",
    tests="gpu::any_card::",
    measures_kernels=True,
    logits_tolerance=0.25,
    hybrid_flags=("--expert-vram", "6G"),
    prompts=(5, 16, 512),
    decode_tokens=128,
    depths=(0, 32768),
    repetitions=3,
    cpu_prompt=512,
    cpu_decode_tokens=32,
    cpu_repetitions=2,
)
SMALL = Scale(
    name="small",
    family="qwen3.6-tiny",
    tests="gpu::any_card::one_card::recorded_models",
    measures_kernels=False,
    logits_tolerance=0.05,
    # With so little VRAM, a streaming buffer holds one expert, so prefill has to reuse the buffers.
    hybrid_flags=("--vram", "12M", "--expert-vram", "1M"),
    prompts=(5,),
    decode_tokens=2,
    depths=(0, 8),
    repetitions=1,
    cpu_prompt=8,
    cpu_decode_tokens=2,
    cpu_repetitions=1,
)
