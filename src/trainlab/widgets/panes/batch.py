"""The Batch view: choose a split, and page through its batches."""

import math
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
        self.activity.observe(self.draw, self._split, self._pager.number)
        return [controls.row(self._split, self._pager.widget), self.picture]

    def draw(self) -> None:
        if not self.facts.data:
            self.picture.value = batch.picture(self.facts)
            return
        data = self.facts.split(self._split.value)
        batches = (data.rows or data.scanned) / (data.batch_size or 1)
        count = max(1, math.floor(batches) if data.drop_last else math.ceil(batches))
        self._pager.reach(count, f"(0 to {count - 1:,})")
        index = self._pager.number.value
        try:
            text = self.session.probe(
                ("batch", data.name, index),
                lambda: self.diagnosis.batch_text(data.name, index),
                "Collating a batch",
            )
        except CannotCheck as reason:
            seen = batch.picture(self.facts) if self.facts.dry_runs else ""
            self.picture.value = hint(str(reason)) + seen
        else:
            self.picture.value = batch.collated(text) + batch.dropped(self.facts, data.name)
