"""Shows the examples in docstrings as code. Markdown would read their `>>>` as quotations."""

import re

import griffe

_EXAMPLE = re.compile(r"^( *)>>> .*(?:\n\1.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    """Puts a code fence around each example."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Rewrites the docstring of an object that was just read."""
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
