"""The Batch view: choose a split, and page through its batches."""

from collections.abc import Sequence

import ipywidgets

from trainlab.skipping import CannotCheck
from trainlab.views import batch
from trainlab.views.templating import hint
from trainlab.widgets import controls
from trainlab.widgets.pager import Pager
from trainlab.widgets.panes.pane import Pane


class BatchPane(Pane):
    def build(self) -> Sequence[ipywidgets.Widget]:
        if not self.facts.data:
            return [self.picture]
        splits = [data.name for data in self.facts.data]
        self._split = ipywidgets.Dropdown(description="split", options=splits)
        self._pager = Pager("batch", first=0)
        ragged = controls.html()
        if self.facts.dry_runs:
            telling = batch.telling(self.facts.dry_runs)
            self._split.value = telling.split
            ragged.value = batch.uncollated(telling)
            self._reach()
            self._pager.number.value = min(telling.rows[:1], default=0) // self._batch_size()
        controls.set_visible(self._split, len(splits) > 1)
        self.activity.observe(self.draw, self._split, self._pager.number)
        return [ragged, controls.row(self._split, self._pager.widget), self.picture]

    def draw(self) -> None:
        if not self.facts.data:
            self.picture.value = batch.picture(self.facts)
            return
        self._reach()
        split, index = self._split.value, self._pager.number.value
        try:
            text = self.session.probe(
                ("batch", split, index),
                lambda: self.diagnosis.batch_text(split, index),
                "Collating a batch",
            )
        except CannotCheck as reason:
            shown = hint(str(reason))
        else:
            shown = batch.collated(text)
        self.picture.value = shown + batch.dropped(self.facts, split)

    def _batch_size(self) -> int:
        return self.facts.split(self._split.value).batch_size or 1

    def _reach(self) -> None:
        data = self.facts.split(self._split.value)
        known = self.diagnosis.batch_count(data.name)
        count = max(1, data.scanned // self._batch_size() if known is None else known)
        self._pager.reach(count, f"(0 to {count - 1:,})")
