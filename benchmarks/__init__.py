"""Measurements beside their floors and peers. docs/performance.md has the method and figures."""
