"""A pinyin input method: readings, samples of typing, a model, and decoding."""
