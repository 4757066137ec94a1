"""A model known only from a transcript. It can be asked nothing new."""

from collections.abc import Sequence
from typing import NoReturn

from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.protocol import Capability
from voirdire.engine.records import Mode, ModelIdentity, Query


class OfflineModel:
    max_concurrency, cache_key = 0, "recorded"
    user_query_mode: Mode = "completion"

    def __init__(self, name: str) -> None:
        self.name = name

    def detect_capabilities(self) -> frozenset[Capability]:
        return frozenset()

    def resolve_identity(self) -> ModelIdentity:
        return ModelIdentity(self.name, "recorded")

    def validate_query(self, query: Query) -> None:
        self._raise_offline_error()

    def close(self) -> None:
        """Nothing is held."""

    def _raise_offline_error(self, items: Sequence[object] = (), how: object = None) -> NoReturn:
        raise BadInput(f"{self.name} is only recorded, so it cannot be asked anything.")

    submit = generate = score_tokens = _raise_offline_error
