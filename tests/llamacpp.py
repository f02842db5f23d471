"""llama.cpp itself, through llama-cpp-python, for the tests marked `models` and for the benchmarks."""

import ctypes
import os
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np

PROSE = "\n".join(topics[name] for name in sorted(topics))
_F32 = 0


def load(path, *, context=512, **options):
    """A model to use in `with`. Its cache is float32, so that only the weights limit its precision."""
    from llama_cpp import Llama

    threads = {"n_threads": 1, "n_threads_batch": 1}  # More would spin, and crawl on a busy machine.
    cache = {"type_k": _F32, "type_v": _F32}
    return closing(Llama(str(path), n_ctx=context, verbose=False, **threads, **cache, **options))


def token_ids(model, text):
    return model.tokenize(text.encode(), add_bos=True, special=True)


def logits(model, ids):
    """The model must have been loaded with logits_all."""
    model.reset()
    model.eval(ids)
    return np.array(model.scores[: len(ids)])


def quantize(source, destination, recipe, *, pure=False, importance=None):
    """What llama-quantize does once it has read its arguments. `importance` has float32 arrays by name."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{recipe.upper()}"), pure
    if importance:
        entries = (llama_cpp.llama_model_imatrix_data * (len(importance) + 1))()
        for entry, (name, weights) in zip(entries, importance.items(), strict=False):
            entry.name, entry.size = name.encode(), weights.size
            entry.data = weights.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        options.imatrix = entries
    failed = llama_cpp.llama_model_quantize(
        os.fsencode(source), os.fsencode(destination), ctypes.byref(options)
    )
    assert not failed, f"llama.cpp could not quantize {source}"
    return destination
