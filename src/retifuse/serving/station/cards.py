"""A model's card as HTML, with its limits first."""

import re
from itertools import pairwise

from markdown_it import MarkdownIt

_LIMITS = re.compile(r"limit|caveat|warning", re.I)


def render_card(text: str) -> dict[str, str]:
    """`limits` and `rest`. Markup in the text stays text, and nothing is loaded or linked."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    markdown.disable(["image", "autolink"])
    for rule in ("link_open", "link_close"):  # they would lead to files that are not served
        markdown.add_render_rule(rule, lambda *_: "")
    tokens = markdown.parse(text)
    starts = [
        at
        for at, token in enumerate(tokens)
        if not at or (token.type == "heading_open" and token.tag <= "h2" and not token.level)
    ]
    parts = {"limits": "", "rest": ""}
    for start, end in pairwise([*starts, len(tokens)]):
        section = tokens[start:end]
        is_limits = section[0].type == "heading_open" and _LIMITS.search(section[1].content)
        html = markdown.renderer.render(section, markdown.options, {})
        parts["limits" if is_limits else "rest"] += html
    return parts
