from tests.support.versions import start_either_hub

__all__ = ["start_either_hub"]
