"""Models behind an OpenAI-compatible server: what it can do, and the back ends that ask it."""
