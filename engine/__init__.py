"""Everything that computes: models, queries, methods and the verdict."""

import os
import sys

# The libraries read these on import. Huge pages save torch many page faults on large tensors,
# and short spins keep its threads and numpy's from holding a core that the other wants.
for _name, _value in {
    "GOMP_SPINCOUNT": "10000",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "OPENBLAS_THREAD_TIMEOUT": "10",
    "THP_MEM_ALLOC_ENABLE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "USE_HUB_KERNELS": "NO",
}.items():
    os.environ.setdefault(_name, _value)

# With this package in reach, merely importing GPT-Neo downloads code from the Hub and runs it.
sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
