"""The queue's kinds, in MCAD's format: AppWrappers and QuotaSubtrees. Gated pods queue likewise."""
