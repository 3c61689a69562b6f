"""Trains a PyTorch model on Lockstep's servers. docs/from-pytorch.md shows how."""

from lockstep.torch.embedding import Embedding
from lockstep.torch.trainer import Trainer

__all__ = ["Embedding", "Trainer"]
