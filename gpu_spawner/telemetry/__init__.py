"""What each pod does with its GPUs, as Prometheus has recorded it. Admission never reads this."""
