"""Lets PyPI's torchvision be imported beside a CPU build of torch, which saves installing 5 GB for CUDA.

Its compiled operators can't be loaded there, and only this module of it insists on them.
"""

import sys
import types

sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")
