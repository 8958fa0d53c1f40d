"""One file to a kind of report. None imports another, and `dispatch` finds them all by itself."""
