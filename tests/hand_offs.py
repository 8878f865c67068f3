"""Taking out each wait and each record_stream in turn, to see that a checker notices."""

import re
import sys
from pathlib import Path
from unittest import mock

import trainpipe
from trainpipe.streams import Handoff


def source_files():
    return sorted(Path(trainpipe.__file__).parent.rglob("*.py"))


def hand_off_sites():
    return {
        (str(file), number)
        for file in source_files()
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if re.search(r"\.take\(\)", line)
    }


def without(site, left_out):
    """Handoff.take, less its wait or its record_stream at one place in the source."""
    take = Handoff.take

    def mutant(handoff):
        caller = sys._getframe(1)
        if (caller.f_code.co_filename, caller.f_lineno) != site or handoff._event is None:
            return take(handoff)
        if left_out == "wait":
            handoff._streams.retain(handoff.value)
        else:
            handoff._streams.wait(handoff._event)
        return handoff.value

    return mock.patch.object(Handoff, "take", mutant)
