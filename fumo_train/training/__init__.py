"""Starting a run or continuing it."""
