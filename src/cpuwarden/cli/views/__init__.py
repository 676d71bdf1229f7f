"""How commands draw their results: terminal text and SVG."""
