"""slips.py COMPILER OPTION... SOURCE: checks the first error of each slip, in one compiler run.

A slip is the code from one `// says WORDS` to the next. An error anywhere else is a fault too.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ERROR = re.compile(r"^(.*?)[:(](\d+)(?::\d+|\)): (?:fatal )?error.*", re.MULTILINE)
SKIPPED = "the rest is skipped"  # the text of an #error in the source

source = Path(sys.argv[-1])
slips = {
    number: line.split("// says ")[1]
    for number, line in enumerate(source.read_text(encoding="utf-8").splitlines(), start=1)
    if line.lstrip().startswith("// says ")
}

english = os.environ | {"LC_ALL": "C"}
printed = subprocess.run(sys.argv[1:], capture_output=True, text=True, env=english).stderr
first_errors: dict[int, str] = {}
for error in ERROR.finditer(printed):
    at = int(error[2])
    if Path(error[1]) != source or at < min(slips):
        sys.exit(f"an error outside the slips: {error[0]}")
    if SKIPPED in error[0]:
        slips = {start: words for start, words in slips.items() if start < at}
    else:
        first_errors.setdefault(max(start for start in slips if start < at), error[0])

assert slips, "the source was not understood"
faults = [
    f"{source}:{start}: wanted '{words}', but got {first_errors.get(start, 'no error')}"
    for start, words in slips.items()
    if words.lower() not in first_errors.get(start, "").lower().replace("_", " ")
]
if faults:
    sys.exit("\n".join(faults))
