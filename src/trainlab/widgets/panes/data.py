"""The Data view: slide the length limit, and page through the rows behind a figure."""

import math
from collections.abc import Iterable, Sequence

import ipywidgets
from markupsafe import Markup

from trainlab.views import data, served
from trainlab.widgets import controls
from trainlab.widgets.pager import Pager
from trainlab.widgets.panes.pane import Pane, render_or_hint

_ROWS_PER_PAGE = 6


class DataPane(Pane):
    def build(self) -> Sequence[ipywidgets.Widget]:
        if (contents := self.facts.contents) is None:
            return [self.body]
        longest = max(1, data.longest(contents))
        self._limit = ipywidgets.IntSlider(
            longest, min=1, max=longest, description="length limit", continuous_update=False
        )
        self._selections = data.selections(contents)
        self._choice = ipywidgets.Dropdown(description="rows", options=list(self._selections))
        self._pager = Pager("page", first=1)
        self._lengths, self._rows = controls.html(), controls.html()
        self._slider = controls.row(self._limit)
        self.activity.observe(self._draw_lengths, self._limit)
        self.activity.observe(self._turn_to_first_page, self._choice)
        self.activity.observe(self._draw_rows, self._pager.number)
        choices = controls.row(self._choice, self._pager.widget)
        return [*self._build_served(), self.body, self._lengths, self._slider, choices, self._rows]

    def _build_served(self) -> Sequence[ipywidgets.Widget]:
        self._served, self._example = controls.html(), Pager("example", first=1)
        count = len(data.served_rows(self.facts))
        self._example.set_page_count(max(1, count), f"of {count:,}")
        self.activity.observe(self._draw_served, self._example.number)
        pager = controls.row(self._example.widget)
        controls.set_visible(self._served, count > 0)
        controls.set_visible(pager, count > 1)
        return [self._served, pager]

    def draw(self) -> None:
        if self.facts.contents is None:
            self.body.value = data.render(self.facts)
            return
        self.body.value = data.overview(self.facts)
        self._draw_served()
        self._draw_lengths()
        self._draw_rows()

    def _draw_served(self) -> None:
        if rows := data.served_rows(self.facts):
            self._served.value = served.render(rows[self._example.number.value - 1])

    def _draw_lengths(self) -> None:
        assert self.facts.contents is not None
        self._lengths.value = data.lengths(self.facts.contents, self._limit.value)
        controls.set_visible(self._slider, bool(self._lengths.value))

    def _turn_to_first_page(self) -> None:
        self._pager.number.value = 1
        self._draw_rows()

    def _draw_rows(self) -> None:
        assert self.facts.contents is not None
        split, rows, partners = self._selections[self._choice.value]
        pages = math.ceil(len(rows) / _ROWS_PER_PAGE)
        self._pager.set_page_count(pages, f"of {pages:,}")
        end = self._pager.number.value * _ROWS_PER_PAGE
        page = slice(end - _ROWS_PER_PAGE, end)
        shown = self._page_of(split, rows[page])
        if partners and (train := self.facts.contents.train):
            shown += data.partners_title(train.name) + self._page_of(train.name, partners[page])
        self._rows.value = shown

    def _page_of(self, split: str, rows: Iterable[int]) -> Markup:
        numbers = tuple(map(int, rows))

        def collated() -> Markup:
            key = ("rows", split, numbers)
            return data.rows(
                self.session.cached(key, lambda: self.diagnosis.rows_text(split, numbers))
            )

        return render_or_hint(collated)
