"""Python imports this at start-up. It gives the process the emulated CUDA device once torch is imported."""

import importlib.util
import sys
from pathlib import Path


class AroundTorch:
    """An import hook: the device's C++ half must load before torch does, and its Python half after."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec("torch")
        sys.meta_path.insert(0, self)  # looking torch up does not mean importing it
        import_torch = spec.loader.exec_module

        def exec_module(module):
            sys.meta_path.remove(self)
            from tests.emulated_cuda import native

            native.load(Path(spec.origin).parent)
            import_torch(module)
            from tests.emulated_cuda import api, nccl, operators

            for part in (operators, api, nccl):
                part.install()

        spec.loader.exec_module = exec_module
        return spec


sys.path.append(str(Path(__file__).resolve().parents[3]))
sys.meta_path.insert(0, AroundTorch())
