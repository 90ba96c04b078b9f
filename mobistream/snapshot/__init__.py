"""Consistent snapshots of a group whose members roam: every state, and every message in flight."""

from mobistream.snapshot.algorithm import Snapshot
from mobistream.snapshot.group import Group
from mobistream.snapshot.membership import GroupError

__all__ = ["Group", "GroupError", "Snapshot"]
