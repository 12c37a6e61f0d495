"""A MkDocs hook that turns `<!-- entries of ATTACKS -->` into a section for each entry."""

import re

from meetsafe import extend

DOCSTRING = """
::: {0.__module__}.{0.__qualname__}
    options:
      members: false
      show_root_heading: false
      show_root_toc_entry: false
"""


def section(name, maker):
    # A base class that is no entry itself has no section, but describes some of the options.
    bases = [
        base
        for base in getattr(maker, "__mro__", ())
        if extend.Attack in base.__mro__[1:] and base not in extend.ATTACKS.values()
    ]
    return f"\n## `{name}`\n" + "".join(map(DOCSTRING.format, [maker, *bases]))


def on_page_markdown(markdown, **context):
    def sections(marker):
        return "".join(section(*entry) for entry in getattr(extend, marker[1]).items())

    return re.sub(r"<!-- entries of (\w+) -->", sections, markdown)
