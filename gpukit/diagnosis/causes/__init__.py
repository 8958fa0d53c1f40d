"""One module for each family of causes. Each cause returns a `Finding`, or None if it does not apply."""
