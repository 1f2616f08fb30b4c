"""Published vision-language models, as a backbone and a decoder."""
