"""Decodes NVFP4: weight = four-bit float * an FP8 scale for each 16 * a scale for the whole tensor."""

from array import array

from apr.checkpoints.fp8 import fp8_levels
from apr.checkpoints.parts import Blocks, Parts, Weight, misshapen
from apr.checkpoints.scaled import Repacked, Scaled, levels_of, looked_up
from apr.dtypes import DTYPES

_GROUP = 16
E2M1 = levels_of(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_E4M3 = array("f", fp8_levels("F8_E4M3"))


def nvfp4_weight(parts: Parts, module: str, name: str, *, times: float = 1, over: float = 1) -> Weight:
    """Decode the codes in `name`. ModelOpt multiplies by the tensor's scale; compressed-tensors divides."""
    codes = parts.take(name, ("U8",), (None, None))
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    if columns % _GROUP:
        raise misshapen(name, codes, f"of whole groups of {_GROUP // 2} bytes")
    scales = parts.take(f"{module}.weight_scale", ("F8_E4M3",), (rows, columns // _GROUP)).data
    scale_levels = levels_of(level * times / over for level in _E4M3)
    values = Scaled(
        codes.data,
        "nibbles",
        (rows, columns),
        levels=E2M1,
        scales=looked_up(scales, "bytes", (rows, columns // _GROUP), scale_levels),
        block=(1, _GROUP),
        place=parts.place(name),
    )
    blocks = Blocks("NVFP4", lambda: Repacked("NVFP4", codes.data, scales, parts.place(name)), times / over)
    fits = DTYPES["NVFP4"].fits([columns])
    return Weight(f"{module}.weight", name, (rows, columns), values, blocks if fits else None)
