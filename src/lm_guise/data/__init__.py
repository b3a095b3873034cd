"""Users' files and published corpora: texts, prompts, attributes, dialogues and settings."""
