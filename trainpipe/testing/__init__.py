"""Helpers with which users test their models on one machine without a GPU.

`ranks.py` starts process groups. `device.py` simulates a GPU's streams, and `races.py` checks their use.
"""

from trainpipe.testing.device import SimulatedDevice, StreamRace
from trainpipe.testing.ranks import RanksFailed, mock_pg, run_ranks

__all__ = ["RanksFailed", "SimulatedDevice", "StreamRace", "mock_pg", "run_ranks"]
