"""Quota trees, the ledger of what is used, and Kueue's arithmetic."""
