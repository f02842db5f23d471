"""Every speed and quality goal. A ratio is the peer's cost over ours, so higher is better.

To add one, write a row here and a benchmark that calls `compare` with its key. Its floor follows from its
measurements (bench/measured.py).
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    title: str
    peer: str
    goal: float
    avx2_goal: float | None = None  # where the AVX2 backend has a goal of its own
    limit: str | None = None  # the limit of bench/test_machine.py that bounds its bytes a second
    gated: bool = True  # False where the ratio swings from one CPU, or one run, to the next
    portable: bool = False  # True where the ratio is the same on every CPU and backend

    def goal_for(self, backend: str) -> float:
        return self.avx2_goal if backend != "avx512" and self.avx2_goal else self.goal


SIMPLE_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
K_TYPES = ("Q4_K", "Q5_K", "Q6_K")
# Further types that are rounded to ggml's bytes, with no search.
ROUNDED_TYPES = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "MXFP4", "NVFP4", "F8_E4M3")
# Further searched types, each with its goal under importance on AVX-512. AVX2's is half of that.
LOW_BIT_GOALS = {"Q2_K": 20, "Q3_K": 10, "IQ4_NL": 10, "IQ4_XS": 10, "IQ1_S": 10, "IQ1_M": 10}
LOW_BIT_GOALS |= dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), 20)
FURTHER_TYPES = (*LOW_BIT_GOALS, *ROUNDED_TYPES)

GOALS: dict[str, Goal] = {}

# Kernels, on one thread
for name in SIMPLE_TYPES:
    best, avx2 = (12, 8) if name == "Q8_0" else (6, 4)
    GOALS[f"quantize-{name}"] = Goal(f"Quantize {name}, in cache", "ggml", best, avx2)
    GOALS[f"quantize-large-{name}"] = Goal(
        f"Quantize {name}, 256 MiB", "merely reading it", 0.7, limit="read"
    )
for name, best in zip(K_TYPES, (20, 15, 10), strict=True):
    GOALS[f"quantize-{name}"] = Goal(f"Quantize {name}, one thread", "ggml", best, best / 2)
for name in (*SIMPLE_TYPES[:4], *K_TYPES):
    GOALS[f"quantize-importance-{name}"] = Goal(f"Quantize {name} with importance", "ggml", 10)
for name in (*SIMPLE_TYPES, *K_TYPES):
    GOALS[f"dequantize-{name}"] = Goal(
        f"Dequantize {name}, in cache", "ggml", 1.2 if name in K_TYPES else 1.5
    )
    GOALS[f"dequantize-large-{name}"] = Goal(
        f"Dequantize {name}, 256 MiB", "ggml", 2, limit="non-temporal store"
    )
for name, best in LOW_BIT_GOALS.items():
    GOALS[f"quantize-importance-{name}"] = Goal(f"Quantize {name} with importance", "ggml", best, best / 2)
for name in ROUNDED_TYPES:
    GOALS[f"quantize-{name}"] = Goal(f"Quantize {name}, in cache", "ggml", 2)
for name in FURTHER_TYPES:
    GOALS[f"dequantize-{name}"] = Goal(f"Dequantize {name}, in cache", "ggml", 1)
GOALS["crc32"] = Goal("CRC32, in cache", "isal", 0.95)
GOALS["crc32-large"] = Goal("CRC32, 256 MiB", "isal", 0.95, limit="read")

# Inference
for name, over_numpy in (("Q4_0", 3), ("Q4_K", 3), ("Q8_0", 2.3)):
    title = f"linear, one row, {name}"
    GOALS[f"linear-{name}"] = Goal(title, "NumPy float32", over_numpy)
    GOALS[f"linear-batch-{name}"] = Goal(f"linear, 256 rows, {name}", "NumPy float32", 0.8)
for name in FURTHER_TYPES:
    GOALS[f"linear-{name}"] = Goal(f"linear, one row, {name}", "NumPy float32", 1)
for name in (*SIMPLE_TYPES, *K_TYPES, *FURTHER_TYPES):
    must_match_ggml = name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS")
    GOALS[f"int8-{name}"] = Goal(
        f"linear in int8, one row, {name}", "ggml vec_dot", 1 if must_match_ggml else 0.7
    )
for name in ("Q4_0", "Q4_K", "Q8_0"):
    for rows in (32, 512):
        GOALS[f"int8-{rows}-{name}"] = Goal(f"linear in int8, {rows} rows, {name}", "NumPy float32", 1.5)
GOALS["generate-int8"] = Goal("Tokens a second in int8, SmolLM2-360M Q4_0", "llama.cpp", 0.8)
GOALS["generate"] = Goal("Tokens a second, SmolLM2-360M Q4_0", "transformers float32", 1.5, gated=False)
GOALS["generate-busy"] = Goal("Tokens a second in int8, with one of two cores taken", "apr, undisturbed", 0.5)
GOALS["minilm"] = Goal("MiniLM Q8_0 in int8, 32 sentences", "transformers float32", 1.5)
GOALS["vit"] = Goal("ViT Q8_0 in int8, one image", "transformers float32", 1.5)

# Loading
TWO_READERS = "read, two threads"
GOALS["load"] = Goal("Checked load", "safetensors", 2.5, limit=TWO_READERS, gated=False)
# Here malloc gives safetensors the pages of its last load.
GOALS["load-again"] = Goal("Checked load, repeated", "safetensors", 1, limit=TWO_READERS, gated=False)
GOALS["load-read"] = Goal("Checked load", "merely reading it into fresh memory", 0.6, limit=TWO_READERS)
GOALS["load-mmap"] = Goal("Checked load_mmap", "safetensors", 8, limit=TWO_READERS, gated=False)
GOALS["load-mmap-crc32"] = Goal("Checked load_mmap", "bare CRC32 of a fresh map", 0.85, limit=TWO_READERS)
GOALS["load-mmap-crc32-large"] = Goal(
    "Checked load_mmap, tensors of 16 MiB", "bare CRC32 of a fresh map", 0.85, limit=TWO_READERS
)
GOALS["import"] = Goal("import apr", "import numpy", 1 / 1.5)
GOALS["open-gguf"] = Goal("Open a GGUF file", "gguf-py", 30)
GOALS["vector"] = Goal("Decode a Vector of 10 million floats", "a copy", 1)

# Protection
GOALS["verify-blake3"] = Goal("Verify a signed file", "bare BLAKE3 of a fresh map", 0.85, limit=TWO_READERS)
GOALS["verify-blake3-large"] = Goal(
    "Verify a signed file, tensors of 16 MiB", "bare BLAKE3 of a fresh map", 0.85, limit=TWO_READERS
)
GOALS["load-encrypted"] = Goal("Load an encrypted file", "tensorizer", 2.5, gated=False)
GOALS["load-encrypted-plain"] = Goal("Load an encrypted file", "safetensors, unencrypted", 1, gated=False)
GOALS["load-encrypted-plain-again"] = Goal(
    "Load an encrypted file, repeated", "safetensors, unencrypted", 1, gated=False
)
GOALS["load-encrypted-own"] = Goal("Load an encrypted file", "apr, unencrypted", 0.5)
GOALS["compress"] = Goal("Compress bf16", "zipnn", 1.5)
GOALS["decompress"] = Goal("Decompress bf16", "zipnn", 1.2)

# Scale
GOALS["scale-size"] = Goal("Convert 8 GiB", "800 MiB, 11 times", 1)
GOALS["scale-count"] = Goal("Save and load 100,000 tensors", "10,000, 11 times", 1)
GOALS["scale-keys"] = Goal("Save 100,000 nearly sorted metadata keys", "10,000, 11 times", 1)

# Whole processes, on two threads
GOALS["job-q4_0"] = Goal("SmolLM2-360M to pure Q4_0", "llama-quantize", 3, limit="write()")
GOALS["job-gguf"] = Goal("GPT-2, F16 GGUF to Q4_K_M", "llama-quantize", 8)
for name in ("IQ3_M", "IQ2_M"):
    GOALS[f"job-{name}"] = Goal(f"GPT-2, F16 GGUF to {name}", "llama-quantize", 12, 8)
GOALS["calibrate"] = Goal("Granite 350M, calibrated Q4_K_M on 16,384 tokens", "four float32 passes", 1)
GOALS["target-size"] = Goal("Granite 350M, calibrated to a size on 16,384 tokens", "six float32 passes", 1)
for name in ("f32", "bf16"):
    title = "Granite 350M, importance matrix of 16,384 tokens"
    GOALS[f"imatrix-{name}"] = Goal(title, f"llama-imatrix, {name.upper()} file", 1)
GOALS["job-folder-gpt2"] = Goal("GPT-2, folder to Q4_K_M GGUF", "converter and llama-quantize", 15)
GOALS["job-folder-granite"] = Goal(
    "Granite 1B experts, folder to Q4_K_M GGUF", "converter and llama-quantize", 15, 10
)
GOALS["job-folder-smollm"] = Goal("SmolLM2-360M, folder to Q4_K_M GGUF", "converter and llama-quantize", 8)
GOALS["job-lora"] = Goal("SmolLM2-360M and a LoRA to Q4_K_M GGUF", "peft, converter and llama-quantize", 10)
for name in ("Q4_K_M", "Q8_0"):
    GOALS[f"job-fp8-{name}"] = Goal(f"SmolLM2-360M in FP8 to {name} GGUF", "apr, from its bf16 twin", 1 / 1.2)
GOALS["release"] = Goal("Granite 350M, a release of eight recipes", "apr, in eight jobs", 1 / 0.6)
GOALS["release-llama"] = Goal(GOALS["release"].title, "converter and llama-quantize", 15, 10)

# Quality, in llama.cpp
GOALS["kl"] = Goal(
    "KL divergence of distilgpt2 Q3_K_M, calibrated on 2,048 tokens",
    "llama-quantize",
    1 / 0.75,
    portable=True,
)

# The most that our KL divergence may be, as a share of the other file's, on like and on unlike text
QUALITY_GOALS = {
    (name, f"peer {name}"): (f"{name}, calibrated", 0.5, 0.9)
    for name in ("Q4_K_M", "Q3_K_M", "IQ3_M", "IQ2_M")
}
QUALITY_GOALS["size of IQ3_M", "peer IQ3_M"] = "calibrated to the size of the peer's IQ3_M", 0.33, 0.9
QUALITY_GOALS["size of IQ3_M", "rival"] = "the same, over the best calibrated recipe and embedding", 0.85, 1
