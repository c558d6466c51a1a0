"""Fails if docs/reference.md omits a public name, or names one that no header has."""

import re
import sys
from pathlib import Path

from headers import public_code

# Formatted code declares these at the start of a line.
DECLARATION = re.compile(
    r"^(?:(?:struct|class|enum class|concept|using) (\w+)\b(?!::)"
    r"|inline constexpr [\w:]+ (\w+) ="
    r"|(?!template|static_assert|return)[a-zA-Z][\w:<>, ]*[ &](\w+)\()",
    re.MULTILINE,
)
# Written as a type, a call or a name of several words: not as a mere variable.
API_NAME = re.compile(r"(?<![\w:])(?!std::|xt::)([A-Z][a-z]\w+|\w+_\w+|\w+(?=\())")

root = Path(sys.argv[1])
code = public_code(root)
declared = {"".join(groups) for groups in DECLARATION.findall(code)}
assert {"View", "batch_fc_forward", "dynamic", "Cuda"} <= declared, (
    "the headers were not understood"
)

page = (root / "docs/reference.md").read_text(encoding="utf-8")
spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page, flags=re.DOTALL))
quoted = "\n".join(span for span in spans if "/" not in span)  # the others are paths

faults = []
if missing := sorted(declared - set(re.findall(r"\w+", quoted))):
    faults.append("missing from docs/reference.md: " + ", ".join(missing))
if unknown := sorted(set(API_NAME.findall(quoted)) - set(re.findall(r"\w+", code))):
    faults.append("in docs/reference.md, but in no public header: " + ", ".join(unknown))
if faults:
    sys.exit("\n".join(faults))
