"""One `progress()` call, the window, what runs ahead of it, and the update."""
