"""The user's code as it was typed: the cells that ran, files, places in them, and edits to them."""
