"""Models on this machine: one loader, under one memory budget."""

import logging
import warnings

# The loader validates what these libraries warn about and raises its own errors. The filter is
# appended and the handler does nothing, so -W and an application's logging settings still apply.
for _library in (
    "accelerate",
    "captum",
    "gguf",
    "huggingface_hub",
    "peft",
    "torch",
    "transformers",
):
    warnings.filterwarnings("ignore", module=rf"{_library}(\.|$)", append=True)
for _library in ("accelerate", "gguf", "peft"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
