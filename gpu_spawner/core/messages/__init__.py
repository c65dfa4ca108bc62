"""Where decisions become sentences. `users` and `admins` put each verdict in their own terms."""
