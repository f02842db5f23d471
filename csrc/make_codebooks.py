"""Prints codebooks.c, the tables of the IQ1, IQ2 and IQ3 types, from gguf-py's codebooks.

python csrc/make_codebooks.py > csrc/codebooks.c
"""

import textwrap

import numpy as np
from gguf import quants

CODEBOOKS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")

HEADER = """\
/* Written by make_codebooks.py. codebooks.h describes the tables. */
#include "codebooks.h"

// clang-format off
"""


def codewords(name: str) -> np.ndarray:
    """One codeword in each row."""
    kind = getattr(quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape) * (8 if name == "IQ1_S" else 1)


def table(name: str, rows: np.ndarray) -> str:
    """A C array with one integer for each row, whose bytes are the row's values."""
    count, width = rows.shape
    words = rows.astype(np.int8).view(f"<u{width}").ravel()
    text = " ".join(f"0x{word:0{2 * width}X}," for word in words)
    body = textwrap.indent(textwrap.fill(text, 106), "    ")
    return f"const uint{8 * width}_t apr_{name}[{count}] = {{\n{body}\n}};\n"


def source() -> str:
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    even = np.column_stack([bits[:128, :7], bits[:128].sum(axis=1) % 2])
    tables = [table(f"{name.lower()}_codebook", codewords(name)) for name in CODEBOOKS]
    return "\n".join([HEADER, *tables, table("sign_masks", -bits), table("even_sign_masks", -even)])


if __name__ == "__main__":
    print(source(), end="")
