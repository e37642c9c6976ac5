"""Playlists that start at a listener's mood and rise."""
