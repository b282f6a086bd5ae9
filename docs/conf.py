"""Sphinx's settings. The pages are Markdown, so that they also read well in the repository."""

from cerebro import __version__

project = "Cerebro"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # most name private aliases; the text says what each argument takes
napoleon_use_ivar = True
python_maximum_signature_line_length = 90

html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}  # fits 100 columns
html_title = f"Cerebro {release}"
html_show_copyright = False
