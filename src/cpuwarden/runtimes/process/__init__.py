"""The built-in runtime of `cpuwarden run`: static pods as host processes."""
