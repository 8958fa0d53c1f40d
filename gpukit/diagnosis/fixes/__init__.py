"""The builders of edits. Only they may call an edit safe, each after checking its own conditions."""
