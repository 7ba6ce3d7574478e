"""What every view's controls have in common."""

from collections.abc import Callable, Sequence

import ipywidgets
from markupsafe import Markup

from trainlab.skipping import CannotCheck
from trainlab.views.templating import hint
from trainlab.widgets import controls
from trainlab.widgets.session import Session


class Pane:
    """One view of one diagnosis. It is built when first opened, and drawn at every opening."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.activity = session.activity
        self.diagnosis = session.diagnosis
        self.facts = session.diagnosis.facts
        self.picture = controls.html()
        self.widget = controls.column(*self.build())

    def build(self) -> Sequence[ipywidgets.Widget]:
        """The controls, with `picture` among them. It makes no probe."""
        return [self.picture]

    def draw(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        controls.close(self.widget)


def or_reason(draw: Callable[[], Markup]) -> Markup:
    """A picture, or in its place why its probe cannot be made."""
    try:
        return draw()
    except CannotCheck as reason:
        return hint(str(reason))
