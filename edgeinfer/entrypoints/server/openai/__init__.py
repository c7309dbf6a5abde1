"""OpenAI's protocol: chat completions, text completions and the model list."""
