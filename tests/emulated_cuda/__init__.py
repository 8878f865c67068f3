"""An emulated CUDA device for a CPU build of torch.

Tensors on it really have the device `cuda`, and true values: the memory is the host's, and every operator
runs its CPU kernel at once. So it shows nothing about speed or about CUDA's own kernels. It does show what a
GPU would refuse, get wrong or wait for.

    device.cpp     the allocator, streams and events; it logs what orders work, and runs none
    native.py      builds and loads that, which must happen before torch is imported
    operators.py   runs each operator, and refuses tensors on mixed devices
    monitor.py     replays the log into the race checker; reports races, unpinned copies and host waits
    api.py         the functions of `torch.cuda`
    nccl.py        NCCL process groups, with gloo underneath
    plugin.py      runs the tests marked `cuda` on it where there is no GPU

Any Python process that has `site` on its path gets the device as it imports torch, and so do its children.
`scripts/emulate_cuda COMMAND` sets that up.
"""

import os
from pathlib import Path

DEVICES = 3
SITE = Path(__file__).with_name("site")
FAULTS = "EMULATED_CUDA_FAULTS"  # the variable that names a file for them; without it they go to stderr


def is_active():
    return str(SITE) in os.environ.get("PYTHONPATH", "").split(os.pathsep)
