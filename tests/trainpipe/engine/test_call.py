"""The table of what an error does to the pipeline."""

import pytest

from trainpipe.engine.call import Call, Point, Recovery, recovery
from trainpipe.engine.lockstep import Failure

OWN, HEARD_OF = Failure("boom", here=True), Failure("boom", here=False)
SPOILED = Recovery(drop_batch=True, drop_window=True)


@pytest.mark.parametrize(
    ("facts", "alone", "expected"),
    [
        ({"point": Point.UPDATING}, True, Recovery(stop=True)),
        ({"point": Point.UPDATING}, False, Recovery(stop=True)),
        ({"point": Point.TAKING}, False, Recovery(stop=True)),
        ({"point": Point.BACKWARD, "adds_gradient": True}, False, Recovery(stop=True)),
        ({"point": Point.CHECKING}, True, Recovery(drop_window=True)),
        ({"point": Point.CHECKING}, False, Recovery(stop=True)),
        ({"point": Point.TAKING}, True, Recovery()),
        ({"point": Point.DONE, "failure": OWN, "adds_gradient": True}, False, Recovery()),
        ({"point": Point.BACKWARD, "adds_gradient": True}, True, SPOILED),
        ({"point": Point.BACKWARD, "failure": HEARD_OF, "adds_gradient": True}, False, SPOILED),
        ({"point": Point.FORWARD, "failure": OWN._replace(gradient_added=True)}, False, SPOILED),
        ({"point": Point.FORWARD, "failure": OWN}, False, Recovery(drop_batch=True)),
        ({"point": Point.FORWARD, "failure": HEARD_OF}, False, Recovery()),
        ({"point": Point.BACKWARD}, True, Recovery(drop_batch=True)),
    ],
)
def test_recovery(facts, alone, expected):
    assert recovery(Call(training=True, **facts), alone) == expected
