"""The one place where verdicts become words: `users` for notebook users, `admins` for the rest."""
