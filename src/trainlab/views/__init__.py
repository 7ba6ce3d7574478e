"""Facts to HTML and SVG, the same for the widget and for export.

A view is a plain function of facts, and never sees a live object. Its markup comes from an
autoescaped template, and takes its colours from `templates/views.css`, which follows the theme.
"""
