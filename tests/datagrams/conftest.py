from tests.roaming.conftest import world

__all__ = ["world"]
