"""Fails if a link in the manual leads to no file, or to no heading of its page."""

import re
import sys
from pathlib import Path


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


root = Path(sys.argv[1])
links = [
    (page, link)
    for page in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
]
assert links, "the pages were not understood"

faults = []
for page, link in links:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists() or (anchor and anchor not in anchors(target)):
        faults.append(f"{page.relative_to(root)}: {link} leads nowhere")
if faults:
    sys.exit("\n".join(faults))
