"""The map stage: each tensor's name and row order in the output format, and its role in the model."""

from apr.constants import GGUF_KEYS_FILE
from apr.tensors.source import Source
from apr.tensors.target import Naming


def map_tensors(
    source: Source, naming: Naming, *, quantizing: bool, casting: bool, mmproj: bool = False
) -> Source:
    """Each part is imported only when it is needed, so a plain copy pays for none of them."""
    if naming is Naming.GGUF:
        from apr.mapping.to_gguf import to_gguf

        source = to_gguf(source, may_decode=quantizing or casting, mmproj=mmproj)
    elif (
        naming is Naming.HUGGING_FACE and GGUF_KEYS_FILE in source.files and "config.json" not in source.files
    ):
        from apr.mapping.restore import to_hugging_face

        source = to_hugging_face(source)
    elif naming is Naming.APRENDER and "config.json" in source.files:
        from apr.mapping.to_aprender import to_aprender

        source = to_aprender(source)
    if quantizing or naming is Naming.GGUF:
        from apr.mapping.roles import assign_roles

        source = assign_roles(source)
    return source
