"""ggml's tensor types by their numbers in a GGUF file."""

from apr.dtypes import DTYPES, DType

# Types that the kernels do not know. Their sizes are enough to list and copy them.
_OPAQUE = (
    DType("Q8_1", 36, 32, ggml_id=9),
    DType("Q8_K", 292, 256, ggml_id=15),
    DType("IQ2_XXS", 66, 256, ggml_id=16),
    DType("IQ2_XS", 74, 256, ggml_id=17),
    DType("IQ3_XXS", 98, 256, ggml_id=18),
    DType("IQ1_S", 50, 256, ggml_id=19),
    DType("IQ3_S", 110, 256, ggml_id=21),
    DType("IQ2_S", 82, 256, ggml_id=22),
    DType("IQ4_XS", 136, 256, ggml_id=23),
    DType("IQ1_M", 56, 256, ggml_id=29),
    DType("TQ1_0", 54, 256, ggml_id=34),
    DType("TQ2_0", 66, 256, ggml_id=35),
    DType("MXFP4", 17, 32, ggml_id=39),
    DType("NVFP4", 36, 64, ggml_id=40),
    DType("Q1_0", 18, 128, ggml_id=41),
    DType("Q2_0", 18, 64, ggml_id=42),
)

BY_NUMBER = {
    dtype.ggml_id: dtype
    for dtype in (*DTYPES.values(), *_OPAQUE, DTYPES["F8_E4M3"]._replace(ggml_id=43))
    if dtype.ggml_id is not None
}
BY_NAME = {dtype.name: dtype for dtype in BY_NUMBER.values()}
