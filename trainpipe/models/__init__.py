"""The ready-made models that the command line trains. They can also be used from Python.

DeepFM, DLRM, DCNv2 and MMoE predict labels, such as clicks, and share `base.py`. SASRec and TwoTower rank the
next item, and share `next_item.py`. Each is an ordinary module that trains as it is in one process, or on
many ranks after `trainpipe.shard`.
"""

from trainpipe.models.base import ClickModel, ClickOutput
from trainpipe.models.dcn import DCNv2
from trainpipe.models.deepfm import DeepFM
from trainpipe.models.dlrm import DLRM
from trainpipe.models.heads import TaskOutput
from trainpipe.models.mmoe import MMoE
from trainpipe.models.next_item import NextItemOutput
from trainpipe.models.sasrec import SASRec
from trainpipe.models.two_tower import TwoTower

__all__ = [
    "DLRM",
    "ClickModel",
    "ClickOutput",
    "DCNv2",
    "DeepFM",
    "MMoE",
    "NextItemOutput",
    "SASRec",
    "TaskOutput",
    "TwoTower",
]
