"""Put the cost of downloading and running local models into words."""

import os

from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.records import Record

# Parameters times tokens in a second: measured on one AVX2 core, and a guess for a GPU.
CPU_CORE_THROUGHPUT = 4e10
GPU_THROUGHPUT = 5e12


class CostEstimate(Record, frozen=True):
    """`needs_confirmation` is true if something will be downloaded or a server asked."""

    lines: tuple[str, ...]
    needs_confirmation: bool


def format_downloads(sizes: dict[str, int]) -> list[str]:
    lines = [f"  {name}: {format_size(size)}" for name, size in sizes.items() if size]
    total = format_size(sum(sizes.values()))
    return [f"To download from Hugging Face: {total}.", *lines] if lines else []


def estimate_seconds(work: float, memory: ModelCache) -> float:
    """`work` is parameters times tokens."""
    on_cpu = memory.device.type == "cpu"
    return work / (
        CPU_CORE_THROUGHPUT * (os.process_cpu_count() or 1) if on_cpu else GPU_THROUGHPUT
    )


def format_duration(work: float, memory: ModelCache) -> str:
    time = estimate_seconds(work, memory)
    return f"{time / 60:.0f} min" if time > 90 else f"{max(time, 1):.0f} s"


def format_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
