"""The GPU policy for KServe model servers."""
