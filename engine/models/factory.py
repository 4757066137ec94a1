"""Turn a case's entries into models."""

from dataclasses import dataclass, field

from voirdire.engine.case.credentials import Credentials
from voirdire.engine.case.endpoint_url import parse_endpoint
from voirdire.engine.case.permissions import get_api_key
from voirdire.engine.case.schema import ModelConfig
from voirdire.engine.core.events import ProgressCallback
from voirdire.engine.models.local.model import LocalModel
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.offline import OfflineModel
from voirdire.engine.models.protocol import Model
from voirdire.engine.models.remote.model import RemoteModel


@dataclass
class ModelFactory:
    model_cache: ModelCache
    credentials: Credentials
    report: ProgressCallback
    _open_models: list[Model] = field(default_factory=list)

    def open_model(self, entry: ModelConfig) -> Model:
        if entry.is_offline:
            return OfflineModel(entry.label)
        real = self.credentials.restore_secrets(entry)
        model: Model = (
            RemoteModel(entry, real, get_api_key(entry), self.report)
            if parse_endpoint(real.model)
            else LocalModel(entry, self.model_cache, self.report, self.credentials.trust_model_code)
        )
        self._open_models.append(model)
        return model

    def close(self) -> None:
        while self._open_models:
            self._open_models.pop().close()
