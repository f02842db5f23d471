"""Every speed and quality goal, and the floors of the cases that are gated.

A ratio is the peer's cost over apr's, so higher is better. To add a case, write its goal here, and a
benchmark that calls `compare` with its key. It is only reported, unless `gate` gives it a floor.

A floor is written by hand, and no recording changes it. It is the goal wherever the recordings clear that
with room for a shared machine's noise. Otherwise it is 60% to 80% of the lowest recording, and `why` gives
the reason. The cases that CI runs get the most room, since its CPU may never have been recorded.
"""

from dataclasses import dataclass

from tests.hub import GRANITE_350M, GRANITE_MOE, OLMO_1B, SMOLLM_135M

NEON_SHARE_OF_AVX2 = 0.25  # This is a guess, since nothing has been measured on ARM.


@dataclass(frozen=True)
class Goal:
    title: str
    peer: str
    goal: float
    avx2_goal: float | None = None  # where the AVX2 backend has a goal of its own
    limit: str | None = None  # the limit of bench/test_machine.py that bounds its bytes a second

    def for_backend(self, backend: str) -> float:
        return self.avx2_goal if backend != "avx512" and self.avx2_goal else self.goal


@dataclass(frozen=True)
class Floor:
    avx512: float
    avx2: float
    neon: float

    def for_backend(self, backend: str) -> float:
        """Return the backend's floor. The scalar backend gets AVX2's, so that falling back to it fails."""
        return {"avx512": self.avx512, "neon": self.neon}.get(backend, self.avx2)


GOALS: dict[str, Goal] = {}
FLOORS: dict[str, Floor] = {}


def gate(key: str, avx512: float, avx2: float, *, neon: float | None = None, why: str = "") -> None:
    """Give a case its floors. If AVX-512's or AVX2's is below the goal, `why` must give the reason."""
    goal = GOALS[key]
    if (avx512 < goal.for_backend("avx512") or avx2 < goal.for_backend("avx2")) and not why:
        raise ValueError(f"the floor of {key} is below its goal, and needs a reason")
    FLOORS[key] = Floor(avx512, avx2, neon or NEON_SHARE_OF_AVX2 * avx2)


SIMPLE_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
K_TYPES = ("Q4_K", "Q5_K", "Q6_K")
# These types are rounded with no search, so their bytes are ggml's.
ROUNDED_TYPES = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "MXFP4", "NVFP4", "F8_E4M3")
# These types are searched. Each has its goal with importance on AVX-512, and AVX2's is half of that.
LOW_BIT_GOALS = {"Q2_K": 20, "Q3_K": 10, "IQ4_NL": 10, "IQ4_XS": 10, "IQ1_S": 10, "IQ1_M": 10}
LOW_BIT_GOALS |= dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), 20)
FURTHER_TYPES = (*LOW_BIT_GOALS, *ROUNDED_TYPES)

# Kernels, on one thread
for name in SIMPLE_TYPES:
    best, avx2 = (12, 8) if name == "Q8_0" else (6, 4)
    GOALS[f"quantize-{name}"] = Goal(f"Quantize {name}, in cache", "ggml", best, avx2)
    GOALS[f"quantize-large-{name}"] = Goal(
        f"Quantize {name}, 256 MiB", "merely reading it", 0.7, limit="read"
    )
gate("quantize-Q8_0", 5.5, 5.5, why="An Intel Ice Lake misses the goal, at 7.8 with AVX-512.")
for name, best in zip(K_TYPES, (20, 15, 10), strict=True):
    GOALS[f"quantize-{name}"] = Goal(f"Quantize {name}, one thread", "ggml", best, best / 2)
for name in (*SIMPLE_TYPES[:4], *K_TYPES):
    GOALS[f"quantize-importance-{name}"] = Goal(f"Quantize {name} with importance", "ggml", 10)
gate("quantize-importance-Q4_K", 8, 8, why="AVX2 has measured 12.1, and Intel's CPUs search more slowly.")
for name in (*SIMPLE_TYPES, *K_TYPES):
    GOALS[f"dequantize-{name}"] = Goal(
        f"Dequantize {name}, in cache", "ggml", 1.2 if name in K_TYPES else 1.5
    )
    GOALS[f"dequantize-large-{name}"] = Goal(
        f"Dequantize {name}, 256 MiB", "ggml", 2, limit="non-temporal store"
    )
gate("dequantize-Q4_0", 1.5, 1.5)
for name, best in LOW_BIT_GOALS.items():
    GOALS[f"quantize-importance-{name}"] = Goal(f"Quantize {name} with importance", "ggml", best, best / 2)
gate("quantize-importance-IQ2_XS", 20, 10)
for name in ROUNDED_TYPES:
    GOALS[f"quantize-{name}"] = Goal(f"Quantize {name}, in cache", "ggml", 2)
for name in FURTHER_TYPES:
    GOALS[f"dequantize-{name}"] = Goal(f"Dequantize {name}, in cache", "ggml", 1)
GOALS["crc32"] = Goal("CRC32, in cache", "isal", 0.95)
gate("crc32", 0.65, 0.65, why="Both sides use the same instructions, so they tie at 0.96 to 0.99.")
GOALS["crc32-large"] = Goal("CRC32, 256 MiB", "isal", 0.95, limit="read")

# Inference
for name, over_numpy in (("Q4_0", 3), ("Q4_K", 3), ("Q8_0", 2.3)):
    title = f"linear, one row, {name}"
    GOALS[f"linear-{name}"] = Goal(title, "NumPy float32", over_numpy)
    GOALS[f"linear-batch-{name}"] = Goal(f"linear, 256 rows, {name}", "NumPy float32", 0.8)
gate("linear-batch-Q4_K", 0.55, 0.55, why="It nearly ties with OpenBLAS, and has measured 0.83.")
for name in FURTHER_TYPES:
    GOALS[f"linear-{name}"] = Goal(f"linear, one row, {name}", "NumPy float32", 1)
for name in (*SIMPLE_TYPES, *K_TYPES, *FURTHER_TYPES):
    must_match_ggml = name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS")
    GOALS[f"int8-{name}"] = Goal(
        f"linear in int8, one row, {name}", "ggml vec_dot", 1 if must_match_ggml else 0.7
    )
gate("int8-Q4_0", 0.7, 0.7, why="It is bound by memory, and a busy host has taken 40% off such ratios.")
for name in ("Q4_0", "Q4_K", "Q8_0"):
    for rows in (32, 512):
        GOALS[f"int8-{rows}-{name}"] = Goal(f"linear in int8, {rows} rows, {name}", "NumPy float32", 1.5)
gate("int8-32-Q4_K", 1.5, 1.5)
GOALS["generate-int8"] = Goal("Tokens a second in int8, SmolLM2-360M Q4_0", "llama.cpp", 0.8)
gate("generate-int8", 0.65, 0.8, why="Zen 4 has measured 0.91, which leaves no room for noise.")
GOALS["generate"] = Goal("Tokens a second, SmolLM2-360M Q4_0", "transformers float32", 1.5)
GOALS["generate-busy"] = Goal("Tokens a second in int8, with one of two cores taken", "apr, undisturbed", 0.5)
GOALS["minilm"] = Goal("MiniLM Q8_0 in int8, 32 sentences", "transformers float32", 1.5)
gate("minilm", 1.25, 0.9, why="Zen 4 has measured 1.71. AVX2 lacks VNNI, and misses the goal at 1.19.")
GOALS["vit"] = Goal("ViT Q8_0 in int8, one image", "transformers float32", 1.5)

# Loading. No ratio to safetensors is gated, since its time swings with the CPU and the state of the heap.
TWO_READERS = "read, two threads"
GOALS["load"] = Goal("Checked load", "safetensors", 2.5, limit=TWO_READERS)
# Here malloc gives safetensors the pages of its last load.
GOALS["load-again"] = Goal("Checked load, repeated", "safetensors", 1, limit=TWO_READERS)
GOALS["load-read"] = Goal("Checked load", "merely reading it into fresh memory", 0.6, limit=TWO_READERS)
gate("load-read", 0.45, 0.45, why="It is bound by memory, and has measured 0.58 to 0.75.")
GOALS["load-mmap"] = Goal("Checked load_mmap", "safetensors", 8, limit=TWO_READERS)
GOALS["load-mmap-crc32"] = Goal("Checked load_mmap", "bare CRC32 of a fresh map", 0.85, limit=TWO_READERS)
gate("load-mmap-crc32", 0.44, 0.44, why="Opening and making the arrays hold it to 0.73.")
GOALS["load-mmap-crc32-large"] = Goal(
    "Checked load_mmap, tensors of 16 MiB", "bare CRC32 of a fresh map", 0.85, limit=TWO_READERS
)
GOALS["import"] = Goal("import apr", "import numpy", 1 / 1.5)
gate("import", 1 / 1.5, 1 / 1.5, neon=1 / 1.5)
GOALS["open-gguf"] = Goal("Open a GGUF file", "gguf-py", 30)
gate("open-gguf", 30, 30, neon=30)
GOALS["vector"] = Goal("Decode a Vector of 10 million floats", "a copy", 1)

# Protection
GOALS["verify-blake3"] = Goal("Verify a signed file", "bare BLAKE3 of a fresh map", 0.85, limit=TWO_READERS)
gate("verify-blake3", 0.45, 0.45, why="It also checks each chunk's CRC32, and has measured 0.65 to 0.88.")
GOALS["verify-blake3-large"] = Goal(
    "Verify a signed file, tensors of 16 MiB", "bare BLAKE3 of a fresh map", 0.85, limit=TWO_READERS
)
GOALS["load-encrypted"] = Goal("Load an encrypted file", "tensorizer", 2.5)
GOALS["load-encrypted-plain"] = Goal("Load an encrypted file", "safetensors, unencrypted", 1)
GOALS["load-encrypted-plain-again"] = Goal("Load an encrypted file, repeated", "safetensors, unencrypted", 1)
GOALS["load-encrypted-own"] = Goal("Load an encrypted file", "apr, unencrypted", 0.5)
gate("load-encrypted-own", 0.35, 0.35, why="Decrypting takes longer than the rest, and it has measured 0.47.")
GOALS["exec"] = Goal("apr exec, SmolLM2-135M signed and encrypted", "a process that calls apr.load", 1 / 1.3)
GOALS["compress"] = Goal("Compress bf16", "zipnn", 1.5)
GOALS["decompress"] = Goal("Decompress bf16", "zipnn", 1.2)

# Scale
GOALS["scale-size"] = Goal("Convert 8 GiB", "800 MiB, 11 times", 1)
GOALS["scale-count"] = Goal("Save and load 100,000 tensors", "10,000, 11 times", 1)
GOALS["scale-keys"] = Goal("Save 100,000 nearly sorted metadata keys", "10,000, 11 times", 1)

# Whole processes, on two threads
GOALS["job-q4_0"] = Goal("SmolLM2-360M to pure Q4_0", "llama-quantize", 3, limit="write()")
GOALS["job-gguf"] = Goal("GPT-2, F16 GGUF to Q4_K_M", "llama-quantize", 8)
gate("job-gguf", 6, 6, why="It has measured 9.3 to 12.3, and start-up is much of so short a job.")
for name in ("IQ3_M", "IQ2_M"):
    GOALS[f"job-{name}"] = Goal(f"GPT-2, F16 GGUF to {name}", "llama-quantize", 12, 8)
gate("job-IQ3_M", 12, 8)
# Calibrated jobs read 16,384 tokens. The goals for AVX-512 assume VNNI, and those for AVX2 do not.
_earlier = set(GOALS)
TOOLS = "llama-imatrix and llama-quantize"
for kind, model in (("dense", "Granite 350M"), ("experts", "Granite 1B experts")):
    for name in ("Q4_K_M", "IQ3_M"):
        GOALS[f"calibrate-{name}-{kind}"] = Goal(f"{model}, calibrated {name}", TOOLS, 1, 1 / 1.5)
    GOALS[f"target-size-{kind}"] = Goal(f"{model}, calibrated to the size of IQ3_M", TOOLS, 1 / 1.5, 1 / 2.2)
    GOALS[f"release-{kind}"] = Goal(f"{model}, a release of six calibrated recipes", TOOLS, 1 / 1.5, 1 / 2.2)
    GOALS[f"imatrix-{kind}"] = Goal(f"{model}, importance matrix", "llama-imatrix", 1 / 0.5, 1 / 0.7)
gate(
    "calibrate-Q4_K_M-dense", 0.45, 0.55, why="Zen 5 misses the goal at 0.63, and AVX2 just meets it at 0.72."
)
gate("calibrate-Q4_K_M-experts", 0.55, 0.55, why="Zen 5 misses the goal at 0.79, and AVX2 has no recording.")
gate("target-size-dense", 0.36, 1 / 2.2, why="Zen 5 misses the goal, at 0.52.")
gate("release-dense", 0.3, 0.3, why="Zen 5 misses the goal at 0.43, and AVX2 has no recording.")
gate("imatrix-dense", 0.85, 1 / 0.7, why="Zen 5 misses the goal, at 1.22.")
GOALS["calibrate-3b"] = Goal("SmolLM3-3B, calibrated Q4_K_M", TOOLS, 1, 1 / 1.5)
GOALS["cluster"] = Goal("SmolLM2-135M, calibrated on two one-thread workers", "apr, on one such worker", 1.6)
gate("cluster", 1.1, 1.1, why="It misses the goal at 1.41, on two cores that also run the command.")
CALIBRATED_JOBS = [key for key in GOALS if key not in _earlier]
GOALS["job-folder-gpt2"] = Goal("GPT-2, folder to Q4_K_M GGUF", "converter and llama-quantize", 15)
GOALS["job-folder-granite"] = Goal(
    "Granite 1B experts, folder to Q4_K_M GGUF", "converter and llama-quantize", 15, 10
)
GOALS["job-folder-smollm"] = Goal("SmolLM2-360M, folder to Q4_K_M GGUF", "converter and llama-quantize", 8)
gate("job-folder-smollm", 8, 8)
GOALS["job-lora"] = Goal("SmolLM2-360M and a LoRA to Q4_K_M GGUF", "peft, converter and llama-quantize", 10)
gate("job-lora", 10, 10)
for name in ("Q4_K_M", "Q8_0"):
    GOALS[f"job-fp8-{name}"] = Goal(f"SmolLM2-360M in FP8 to {name} GGUF", "apr, from its bf16 twin", 1 / 1.2)
GOALS["release"] = Goal("Granite 350M, a release of eight recipes", "apr, in eight jobs", 1 / 0.6)
GOALS["release-llama"] = Goal(GOALS["release"].title, "converter and llama-quantize", 15, 10)
gate("release-llama", 12, 9, why="It has measured 16.9, and 12.6 on AVX2, and it is timed only once.")

# Quality, in llama.cpp
GOALS["kl"] = Goal(
    "KL divergence of distilgpt2 Q3_K_M, calibrated on 2,048 tokens", "llama-quantize", 1 / 0.75
)
# This floor is 0.95 of the 1.65 that is measured, on any CPU. Other kernels in torch move that by about 1%.
gate("kl", 1.57, 1.57, neon=1.57)

# Each pair of files has a title, and the most that the first one's KL divergence may be as a share of the
# second one's: on text like the calibration text, and on unlike text.
QUALITY_GOALS = {
    (name, f"peer {name}"): (f"{name}, calibrated", 0.5, 0.9)
    for name in ("Q4_K_M", "Q3_K_M", "IQ3_M", "IQ2_M")
}
QUALITY_GOALS["size of IQ3_M", "peer IQ3_M"] = "calibrated to the size of the peer's IQ3_M", 0.33, 0.9
QUALITY_GOALS["size of IQ3_M", "rival"] = "the same, over the best calibrated recipe and embedding", 0.85, 1


@dataclass(frozen=True)
class OwnTextGoal:
    """The most that apr's KL divergence may be, as a share of that of llama-quantize's recipe `peer`."""

    title: str
    peer: str
    mean: float  # the geometric mean over five kinds of text
    worst: float
    effort: str = "normal"
    by_size: bool = False  # whether apr gets the size of the peer's file, and not its recipe

    def for_model(self, model):
        """Return the goals for the mean and for the worst kind. Granite's large embedding gives more room."""
        return 0.15 if self.by_size and model == GRANITE_350M else self.mean, self.worst


OWN_TEXT_GOALS = {name: OwnTextGoal(name, name, 0.5, 0.65) for name in ("Q4_K_M", "IQ3_M", "IQ2_M")}
OWN_TEXT_GOALS["target size"] = OwnTextGoal("`--target-size`, at IQ3_M's", "IQ3_M", 0.3, 0.5, by_size=True)
OWN_TEXT_GOALS["low"] = OwnTextGoal("IQ3_M, `--effort low`", "IQ3_M", 1, 1, effort="low")
OWN_TEXT_GOALS["high"] = OwnTextGoal("IQ3_M, `--effort high`", "IQ3_M", 0.38, 0.55, effort="high")

# The most time of each effort over the default's, and of sampling over the rest of the default's job.
EFFORT_TIMES = {"low": 1 / 3, "high": 8, "sampling": 0.5}
# Granite's sampling misses its goal, at 0.64. The rest is room for a shared machine's noise.
EFFORT_TIMES_REACHED = {GRANITE_350M: {"sampling": 0.7}}

# Where a model misses a goal, its benchmark holds it to the mean and the worst kind that it has reached.
OWN_TEXT_REACHED = {
    (SMOLLM_135M, "IQ3_M"): (0.53, 0.65),
    (SMOLLM_135M, "IQ2_M"): (0.6, 0.66),
    (SMOLLM_135M, "high"): (0.5, 0.58),
    (GRANITE_350M, "Q4_K_M"): (0.67, 0.72),
    (GRANITE_350M, "target size"): (0.19, 0.5),
    (GRANITE_350M, "high"): (0.45, 0.55),
    (OLMO_1B, "Q4_K_M"): (0.77, 0.8),
    (OLMO_1B, "IQ3_M"): (0.68, 0.74),
    (OLMO_1B, "IQ2_M"): (0.71, 0.81),
    (OLMO_1B, "target size"): (0.46, 0.5),
    (OLMO_1B, "high"): (0.65, 0.69),
    (GRANITE_MOE, "Q4_K_M"): (0.62, 0.69),
    (GRANITE_MOE, "IQ2_M"): (0.6, 0.71),
    (GRANITE_MOE, "target size"): (0.44, 0.54),
    (GRANITE_MOE, "high"): (0.48, 0.55),
}
