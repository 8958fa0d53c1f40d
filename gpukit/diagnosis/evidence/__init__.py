"""Facts about the program that failed. Nothing here words a report or builds an edit."""
