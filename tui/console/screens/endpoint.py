"""A form that describes an endpoint, tests it and adds it as a suspect."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Button, Input, Label, Select, Static

from voirdire.engine.case.credentials import Credentials, redact_case
from voirdire.engine.case.endpoint_url import AUTO_DIALECT
from voirdire.engine.case.permissions import assign_keys
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.core.events import CapabilitiesEvent, Progress
from voirdire.engine.core.registry import DIALECTS
from voirdire.engine.core.sanitization import escape_control_characters
from voirdire.engine.records import EndpointCapabilities
from voirdire.tui.console.screens.dialogs import Dialog
from voirdire.tui.console.worker_client import WorkerClient, WorkerReplied
from voirdire.tui.formatting import format_capabilities
from voirdire.tui.worker import messages

AddedEndpoint = tuple[ModelConfig, dict[str, str]]
SUCCESS_HINT = "Add it, then press a to interrogate it."
FAILURE_HINT = "Check the address, the model and the key variable, and test again."
FORM_FIELDS = {
    "url": ("Address", "http://127.0.0.1:8080"),
    "model": ("Model", "optional if the server has only one"),
    "name": ("Call it", "optional"),
    "key": ("Key variable", "optional: the variable's name, not the key"),
    "rate": ("Rate limit", "optional: requests a second"),
}


class EndpointForm(Dialog[AddedEndpoint]):
    AUTO_FOCUS = "#url"

    def __init__(self, taken: Sequence[str]) -> None:
        super().__init__()
        self._existing_names = taken
        self._worker_client: WorkerClient | None = None

    def compose(self) -> ComposeResult:
        dialects = [(name, name) for name in (AUTO_DIALECT, *DIALECTS) if name != "custom"]
        with self.build_frame("Add an endpoint"):
            with Horizontal(classes="field"):
                yield Label("Dialect")
                yield Select(dialects, value=AUTO_DIALECT, allow_blank=False, compact=True)
            for field, (label, hint) in FORM_FIELDS.items():
                with Horizontal(classes="field"):
                    yield Label(label)
                    yield Input(placeholder=hint, id=field, compact=True)
            yield Static("Testing sends 2 to 4 short queries, outside any session.", id="result")
            with Horizontal(classes="buttons"):
                yield Button("Test", id="test", compact=True)
                yield Button("Add", "primary", id="add", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        try:
            entry, addresses = self._build_endpoint()
        except (VoirdireError, OSError) as error:
            return self._show_message(str(error), "$text-error")
        if event.button.id == "add":
            return self.action_close((entry, addresses))
        self.on_unmount()
        self._worker_client = WorkerClient(self)
        self._worker_client.send_command(
            messages.ProbeEndpointCommand(entry, Credentials(addresses))
        )
        self._show_message("Testing…")

    def on_worker_replied(self, message: WorkerReplied) -> None:
        match message.reply if message.worker_client is self._worker_client else None:
            case CapabilitiesEvent(capabilities=route):
                self._show_message(
                    f"It answers: {format_capabilities(route)}. "
                    f"{_describe_outlook(route)} {SUCCESS_HINT}",
                    "$text-success",
                )
            case messages.ErrorReply(problem):
                self._show_message(f"{problem.rstrip('.')}. {FAILURE_HINT}", "$text-error")
            case Progress(task):
                self._show_message(task)

    def on_unmount(self) -> None:
        if self._worker_client:
            self._worker_client.kill()

    def _build_endpoint(self) -> AddedEndpoint:
        url, model, name, key, rate = (
            self.query_one(f"#{f}", Input).value.strip() for f in FORM_FIELDS
        )
        if not url.lower().startswith(("http://", "https://")):
            raise BadInput("The address must start with http:// or https://.")
        if rate and not (rate.replace(".", "", 1).isdecimal() and float(rate) > 0):
            raise BadInput("The rate limit must be a number above 0.")
        dialect = self.query_one(Select).value
        address = (
            url
            if dialect == AUTO_DIALECT and not model
            else f"{dialect}:{model or 'default'}@{url}"
        )
        entry = ModelConfig(address, name, rate_limit=float(rate) if rate else None)
        case, access = redact_case(assign_keys(Case(suspects=(entry,)), [key] if key else []))
        if case.suspects[0].label in self._existing_names:
            raise BadInput("The case already has a suspect of that name.")
        return case.suspects[0], access.addresses

    def _show_message(self, text: str, style: str = "") -> None:
        self.query_one("#result", Static).update(
            Content.styled(escape_control_characters(text), style)
        )


def _describe_outlook(route: EndpointCapabilities) -> str:
    if not route.continues:
        return "A verdict is possible if it writes nonsense when asked, though in more queries."
    return f"A verdict usually takes {'a few' if route.logprobs else 'about a dozen'} queries."
