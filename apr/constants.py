"""The format's numbers, enumerations and limits. docs/format.md explains them."""

from enum import IntEnum, IntFlag

VERSION = "0.3.0"

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAGIC = b"APRN"
FORMAT_VERSION = (1, 1)
SEALED_VERSION = (1, 2)  # the streamed layout with its metadata encrypted
PLAIN_VERSION = (1, 0)
HEADER_SIZE = 32
ALIGNMENT = 64
CRC_SIZE = 4
NONCE_SIZE = 12
TAG_SIZE = 16  # AES-GCM's authentication tag
MAC_SIZE = 32
MMAP_THRESHOLD = MIB
HUGE_PAGE = 2 * MIB
CHUNK_TARGET = MIB

MAX_UNCOMPRESSED_SIZE = GIB
MAX_HEADER_BLOCK_SIZE = 256 * MIB
MAX_METADATA_SIZE = 16 * MIB
MAX_TABLE_SIZE = 64 * MIB
MAX_DEPTH = 64
MAX_ENTRIES = 1 << 19
MAX_DIMENSIONS = 32
MAX_ELEMENTS = (1 << 59) - 1
MAX_NAME_BYTES = 4096
MAX_CHUNKS = 1 << 22
MAX_CHUNK_SIZE = 64 * MIB
MAX_SHARDS = 4096
MAX_EXPANSION = 64


class Flags(IntFlag):
    """The header's flags."""

    ENCRYPTED = 0x01
    SIGNED = 0x02
    STREAMING = 0x04
    LICENSED = 0x08
    ALIGNED = 0x10
    QUANTIZED = 0x20
    HAS_MODEL_CARD = 0x40


class Compression(IntEnum):
    """The header's compression."""

    NONE = 0
    ZSTD = 1
    ZSTD_MAX = 2
    LZ4 = 3

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")


class ModelType(IntEnum):
    """The kind of model in a file. A number that is not listed here is kept as a plain int."""

    LINEAR_REGRESSION = 0x01
    LOGISTIC_REGRESSION = 0x02
    DECISION_TREE = 0x03
    RANDOM_FOREST = 0x04
    GRADIENT_BOOSTING = 0x05
    KMEANS = 0x06
    PCA = 0x07
    NAIVE_BAYES = 0x08
    KNN = 0x09
    SVM = 0x0A
    NGRAM_LM = 0x10
    TFIDF = 0x11
    COUNT_VECTORIZER = 0x12
    NEURAL_SEQUENTIAL = 0x20
    NEURAL_CUSTOM = 0x21
    CONTENT_RECOMMENDER = 0x30
    MIXTURE_OF_EXPERTS = 0x40
    CUSTOM = 0xFF


def as_model_type(number: int) -> ModelType | int:
    """Return the ModelType with this number, or the number itself if there is none."""
    try:
        return ModelType(number)
    except ValueError:
        return number


def model_type_name(number: int) -> str:
    return getattr(as_model_type(number), "name", f"0x{number:02X}")


SHARD_MARK = "apr_shard"
"""The metadata key that identifies a shard, even a renamed one."""

CARD_CLASHES = "front_matter"
"""The key in a card's `extra` for README keys that have a card field's name but not its type."""

OUTDATED_README = "apr.outdated_readme"
"""The key in `custom` for the SHA-256 of an attached README that an edit of the card has made outdated."""

CALIBRATION_SUFFIX = ".calibration"
"""A destination's name with this suffix is the folder from which its calibration resumes."""

GGUF_KEYS_FILE = "metadata.gguf"
"""The attached file that keeps the typed keys of a model that came from GGUF: a GGUF file with no tensors."""

ESTIMATOR_FILE = "estimator.skops"
"""The attached file that holds a scikit-learn estimator, in a model with no tensors."""
