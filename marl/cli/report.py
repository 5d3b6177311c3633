"""`marl report`: arguments in, a page written and its scores printed."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path

from marl.cli.language import aligned
from marl.data.cells import printable
from marl.report import tables
from marl.report.out_folder import PAGE
from marl.report.page import write_report
from marl.runtime.notices import log


def run_report(arguments: Namespace) -> None:
    # An env may print, and stdout must hold the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        found = write_report(
            arguments.runs,
            arguments.out,
            arguments.metric,
            arguments.threshold,
            not arguments.no_play,
            arguments.trust_code,
        )
    for warning in found.warnings():
        log(f"Warning: {printable(warning)}")
    scores = found.by_configuration.filter(regex=r"^(configuration|runs|scored|(iqm|succeed)(_low|_high)?)$")
    if len(found.things) > 1:
        scores = scores.assign(tested_on=found.by_configuration["tested_on"])
    title = found.metric if found.sign > 0 else f"{found.metric} (lower is better)"
    lines = [f"{title}, with 95% intervals", *aligned(tables.cells(tables.with_headings(scores)))]
    if len(found.things) == 1:
        lines.append(f"Tested on {found.things[0]}.")
    text = "\n".join([*map(printable, lines), f"Report: {printable(str(Path(arguments.out, PAGE)))}"])
    text = text.replace("\N{MINUS SIGN}", "-").replace(tables.NO_VALUE, "-")
    # A terminal may be unable to show a user's names.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
