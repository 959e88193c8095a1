from reports import report

__all__ = ["report"]
