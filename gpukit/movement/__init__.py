"""Moving, saving and loading that work or say why not, and a view of what moving costs."""

from gpukit.movement.checkpoints import load, save
from gpukit.movement.moving import to
from gpukit.movement.watching import transfers

__all__ = ["load", "save", "to", "transfers"]
