"""People's files, tokenizers, and where words and sentences begin."""
