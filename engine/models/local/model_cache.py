"""Keep loaded models within a memory budget, releasing the least recently used."""

import gc
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import psutil
lazy import torch

from voirdire.engine.case.schema import Case, Precision
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.models.local.errors import is_out_of_memory

# The rest is left for activations, the attention cache and other programs.
FREE_MEMORY_FRACTION = 0.6
# One model may take more, since to offload a part of it is many times slower.
SINGLE_MODEL_MEMORY_FRACTION = 0.85
# Parameters. Of the models below this, the old ones in 32 bits lose accuracy in 16.
LARGE_MODEL_PARAMETER_COUNT = 2e9


class ModelCache:
    def __init__(
        self, device: str = "auto", memory_gb: float | None = None, precision: Precision = "auto"
    ) -> None:
        self._device, self._memory_gb, self._precision = device, memory_gb, precision
        # Every network that is alive counts. Only those that are kept here can be released.
        self._network_sizes: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()
        self._cached_models: dict[str, Any] = {}

    @classmethod
    def from_case(cls, case: Case) -> Self:
        return cls(case.device, case.memory_gb, case.precision)

    @cached_property
    def device(self) -> torch.device:
        if self._device == "auto":
            best = torch.accelerator.current_accelerator(check_available=True)
            return best or torch.device("cpu")
        if self._device == "cuda" and torch.cuda.is_available():  # GPU 0 itself may be full
            return torch.device("cuda")
        try:
            return torch.zeros(1, device=self._device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise BadInput(
                f"The device {self._device} is not available. Use auto, cpu, cuda or mps."
            ) from error

    @cached_property
    def budget_bytes(self) -> int:
        """Bytes that loaded weights may take."""
        if self._memory_gb:
            return int(self._memory_gb * 1e9)
        return int(sum(self._measure_free_bytes().values()) * FREE_MEMORY_FRACTION)

    def select_dtype(self, parameters: int, published: object) -> torch.dtype:
        """32 bits, unless they would overflow the budget, or bfloat16 is quicker and as good."""
        if self._precision != "auto":
            chosen: torch.dtype = getattr(torch, self._precision)
            return chosen
        suited = parameters > LARGE_MODEL_PARAMETER_COUNT or published == torch.bfloat16
        half = 4 * parameters > self.budget_bytes or (suited and self._has_fast_bfloat16())
        return torch.bfloat16 if half else torch.float32

    def plan_placement(self, size: int) -> dict[str, Any]:
        """Whole on the roomiest device; else over the GPUs, then main memory, then the disk."""
        capacities, remaining = {}, self.budget_bytes if self._memory_gb else math.inf
        for device, free_bytes in sorted(
            self._measure_free_bytes().items(), key=lambda item: -item[1]
        ):
            capacities[device] = int(min(free_bytes * SINGLE_MODEL_MEMORY_FRACTION, remaining))
            remaining -= capacities[device]
        if size <= capacities[roomiest := next(iter(capacities))]:
            return {"device_map": {"": roomiest}}
        if not any(map(_uses_main_memory, capacities)):
            capacities["cpu"] = int(psutil.virtual_memory().available * FREE_MEMORY_FRACTION)
        return {"device_map": "sequential", "max_memory": capacities}

    def load_within_budget(self, size: int, load: Callable[[], Any]) -> Any:
        """Make room for a network of `size` bytes, load it, and count it while it lives.

        If `load` runs out of memory, other networks are released and it is called again.
        """
        while self._cached_models and size + sum(self._network_sizes.values()) > self.budget_bytes:
            self.release_least_recent()
        while True:
            try:
                network = load()
            except Exception as error:
                if not (self._cached_models and is_out_of_memory(error)):
                    raise
            else:
                self._network_sizes[network] = size
                return network
            self.release_least_recent()

    def get_or_load[Held](self, key: str, load: Callable[[], Held]) -> Held:
        """What `load` gives, kept until its room is needed."""
        held: Held = self._cached_models.pop(key) if key in self._cached_models else load()
        self._cached_models[key] = held
        return held

    def release(self, key: str) -> None:
        if self._cached_models.pop(key, None) is not None:
            self.empty_cache()

    def release_least_recent(self, keep_count: int = 0) -> bool:
        """Release one network if more than `keep_count` are kept. Returns whether it did."""
        if has_surplus := len(self._cached_models) > keep_count:
            self.release(next(iter(self._cached_models)))
        return has_surplus

    def empty_cache(self) -> None:
        """Return the memory of unreferenced tensors to the device."""
        gc.collect()
        if self.device.type in ("cuda", "mps"):
            getattr(torch, self.device.type).empty_cache()

    def _measure_free_bytes(self) -> dict[Any, int]:
        """The free bytes of each device in use, by accelerate's name for it."""
        if self.device.type != "cuda":
            return {self.device.type: psutil.virtual_memory().available}
        gpus = [self.device.index] if ":" in self._device else range(torch.cuda.device_count())
        free_bytes = {}
        for gpu in gpus:
            with suppress(RuntimeError):  # it is full, or in another process's exclusive use
                free_bytes[gpu] = _get_free_gpu_bytes(gpu)
        if not free_bytes:
            raise VoirdireError(
                "Every GPU is full or in exclusive use. Free one, or use --device cpu."
            )
        return free_bytes

    def _has_fast_bfloat16(self) -> bool:
        if self.device.type == "cpu":
            return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
        return self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)


def fits_in_main_memory(size: int) -> bool:
    return size <= psutil.virtual_memory().available * SINGLE_MODEL_MEMORY_FRACTION


def _get_free_gpu_bytes(gpu: int) -> int:
    """Includes what torch has reserved and not allocated."""
    # On an integrated GPU, CUDA counts the reclaimable page cache as used.
    is_integrated = _uses_main_memory(gpu)
    free = psutil.virtual_memory().available if is_integrated else torch.cuda.mem_get_info(gpu)[0]
    return free + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def _uses_main_memory(device: int | str) -> bool:
    """`device` is the index of a CUDA device, or a device type."""
    if isinstance(device, str):
        return device in ("cpu", "mps")
    return torch.cuda.is_available() and bool(
        torch.cuda.get_device_properties(device).is_integrated
    )
