"""Build core widgets in the lab's style, and close them again.

A description is never the user's text: ipywidgets 7 reads it as HTML, and MathJax as TeX.
"""

from collections.abc import Callable, Iterable

import ipywidgets
from markupsafe import Markup

from trainlab.views.templating import stylesheet


def html(markup: Markup | None = None, *classes: str) -> ipywidgets.HTML:
    return _classed(ipywidgets.HTML(str(markup or "")), "tl-html", *classes)


def label(text: str) -> ipywidgets.HTML:
    return html(Markup.escape(text), "tl-muted")


def button(
    text: str, pressed: Callable[[], None], *classes: str, tip: str = ""
) -> ipywidgets.Button:
    made = ipywidgets.Button(description=text, tooltip=tip or text)
    made.on_click(lambda _: pressed())
    return _classed(made, *classes)


def row(*children: ipywidgets.Widget, classes: Iterable[str] = ()) -> ipywidgets.Box:
    return _classed(ipywidgets.Box(children), "tl-controls", *classes)


def column(*children: ipywidgets.Widget, classes: Iterable[str] = ()) -> ipywidgets.Box:
    return _classed(ipywidgets.Box(children), "tl-column", *classes)


def frame() -> ipywidgets.Box:
    """The outermost box. The `ignore` classes keep MathJax 2 and 3 out."""
    return column(classes=("trainlab", "tl-frame", "tex2jax_ignore", "mathjax_ignore"))


def styles(extra: Markup | None = None) -> ipywidgets.HTML:
    """Each display brings its own, since in Colab each is a page of its own."""
    return html(stylesheet("views") + stylesheet("widgets") + (extra or ""), "tl-hidden")


def set_visible(widget: ipywidgets.Widget, visible: bool) -> None:
    (widget.remove_class if visible else widget.add_class)("tl-hidden")


def replace_children(box: ipywidgets.Box, children: Iterable[ipywidgets.Widget]) -> None:
    old, box.children = box.children, tuple(children)
    for child in old:
        if child not in box.children:
            close(child)


def close(widget: ipywidgets.Widget) -> None:
    """Close a widget and all its parts, each of which ipywidgets would keep for good."""
    widget.close()
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    for part in (*getattr(widget, "children", ()), *parts):
        if isinstance(part, ipywidgets.Widget):
            close(part)


def _classed(widget: ipywidgets.DOMWidget, *classes: str) -> ipywidgets.DOMWidget:
    for name in classes:
        widget.add_class(name)
    return widget
