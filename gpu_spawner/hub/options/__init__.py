"""What a user may choose, what they chose, and the spawn form that asks them."""
