from tests.knowledge.places import address, addresses, path, place

__all__ = ["address", "addresses", "path", "place"]
