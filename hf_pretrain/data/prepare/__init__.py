"""Tokenize text into a corpus, on several cores and resumably."""
