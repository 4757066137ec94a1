"""A piece of text that is redrawn only when it changes."""

from textual.content import Content
from textual.widgets import Static


class Caption(Static):
    def set_text(self, text: Content) -> None:
        if not (isinstance(self.content, Content) and text.is_same(self.content)):
            self.update(text, layout=self.styles.is_auto_height or self.styles.is_auto_width)
