"""Images and frames as people have them, and the faces in them."""
