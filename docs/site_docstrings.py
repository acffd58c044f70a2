"""Prepares docstrings, which are plain text, for the site's Markdown. mkdocs.yml loads this."""

import pkgutil
import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
CODE_OR_STAR = re.compile(r"(```.*?```|`[^`]*`|^    [^\n]*)|\*", re.DOTALL | re.MULTILINE)


class AsMarkdown(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        if "__doc__" in cls.members:  # composed when the class is made, so the source lacks it
            text = pkgutil.resolve_name(cls.path).__doc__
            cls.docstring = griffe.Docstring(text, parent=cls, parser="google")
            self.on_instance(obj=cls)

    def on_instance(self, *, obj, **_):
        """Markdown would read `>>>` as quotations, and the stars of a formula as emphasis."""
        if obj.docstring:
            fenced = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = CODE_OR_STAR.sub(lambda found: found[1] or r"\*", fenced)
